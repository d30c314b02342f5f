"""/v1/batches. These routes only change the database, from which a worker takes the batches."""

import re
import time
from typing import TYPE_CHECKING

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.openai import files
from serve_app.api.request.resources import ResourceRequest, as_list
from serve_app.database.rows import new_id
from serve_app.errors import BadRequest, NotFound

if TYPE_CHECKING:
    from serve_app.database.batches import BatchStore

MAX_REQUESTS = 50_000
_ENDPOINTS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings"),
    *("/v1/responses", "/v1/rerank", "/v1/messages"),
)
_LATER = (
    *("errors", "output_file_id", "error_file_id", "in_progress_at", "finalizing_at"),
    *("completed_at", "failed_at", "expired_at", "cancelling_at", "cancelled_at"),
)


async def create(request: ResourceRequest) -> Json:
    store, fields, now = _store_of(request), Fields(await request.json()), int(time.time())
    window = fields.text("completion_window", "24h")
    if not (match := re.fullmatch(r"([1-9]\d{0,2})([hd])", window, re.ASCII)):
        raise fields.bad("completion_window", "must be hours or days, such as 24h or 7d")
    max_age_s = files.max_age_in(fields, "output_expires_after") or files.MAX_AGE_S
    batch = dict.fromkeys(_LATER) | {
        "id": new_id("batch_"),
        "object": "batch",
        "status": "validating",
        "endpoint": fields.choice("endpoint", _ENDPOINTS),
        "input_file_id": (file_id := fields.text("input_file_id", None)),
        "completion_window": window,
        "created_at": now,
        "expires_at": now + int(match[1]) * {"h": 3600, "d": 86400}[match[2]],
        "output_expires_after": {"anchor": "created_at", "seconds": max_age_s},
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        "metadata": fields.child("metadata").values,
    }
    if not await files.store_of(request).get(request.key.tenant, file_id):
        raise NotFound(f"There is no file '{file_id[:100]}'.", param="input_file_id")
    await store.add(request.key.tenant, batch)
    store.added.set()
    return batch


async def listing(request: ResourceRequest) -> Json:
    page = request.page(20, 100)
    return as_list(await _store_of(request).page(request.key.tenant, page), page)


async def retrieve(request: ResourceRequest) -> Json:
    return _found(request, await _store_of(request).get(request.key.tenant, request.id))


async def cancel(request: ResourceRequest) -> Json:
    store = _store_of(request)
    batch = _found(request, await store.cancel(request.key.tenant, request.id))
    if not batch["cancelling_at"]:
        raise BadRequest(f"The batch has already ended as {batch['status']}.")
    store.added.set()
    return batch


def _found(request: ResourceRequest, batch: Json | None) -> Json:
    if not batch:
        raise NotFound(f"There is no batch '{request.id[:100]}'.", param="id")
    return batch


def _store_of(request: ResourceRequest) -> "BatchStore":
    files.store_of(request)
    assert request.service.storage
    return request.service.storage.batches
