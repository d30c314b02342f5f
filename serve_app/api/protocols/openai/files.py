"""/v1/files."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.request.resources import ResourceRequest, as_list
from serve_app.errors import BadRequest, NotFound, StorageDown, TooLarge

if TYPE_CHECKING:
    from serve_app.database.files import FileStore

MAX_AGE_S = 30 * 86400
"""Of a batch's files, unless the request gives another."""
_PURPOSES = ("batch", "user_data", "assistants", "vision", "fine-tune", "evals")
_FORM_BYTES = 2**16
"""Room for a form's other fields and its boundaries."""


def store_of(request: ResourceRequest) -> "FileStore":
    storage = request.service.storage
    if not (storage and storage.files):
        raise BadRequest(
            "This server stores no files or batches. Give its ingress a `state_dir`, or run the "
            "file with `drover batch`.",
            code="not_stored",
        )
    return storage.files


def max_age_in(fields: Fields, name: str) -> int | None:
    if name not in fields:
        return None
    (given := fields.child(name)).choice("anchor", ("created_at",), "created_at")
    given.need("seconds")
    return given.integer("seconds", 1, 2**31)


async def create(request: ResourceRequest) -> Json:
    store, most = store_of(request), request.service.config.limits.max_file
    too_large = TooLarge(f"The file is larger than {most} bytes (limits.max_file).")
    try:
        async with request.limited(most + _FORM_BYTES, too_large).form(
            max_files=1, max_fields=8
        ) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise BadRequest("Send a multipart form that has a 'file'.", param="file")
            if (file.size or 0) > most:
                raise too_large
            purpose, max_age_s = _settings(form)
            name = (file.filename or "upload")[:255]
            document = await store.write(
                request.key.tenant, name, purpose, _chunks(file), max_age_s
            )
    except (HTTPException, ValueError) as error:
        raise BadRequest(f"The form can't be read: {getattr(error, 'detail', error)}") from None
    except OSError as error:
        raise StorageDown(f"The server's temporary folder failed: {error.strerror}.") from None
    await store.publish(document)
    return document


async def listing(request: ResourceRequest) -> Json:
    page = request.page(10_000, 10_000)
    found = await store_of(request).page(request.key.tenant, page, request.query("purpose"))
    return as_list(found, page)


async def retrieve(request: ResourceRequest) -> Json:
    if not (found := await store_of(request).get(request.key.tenant, request.id)):
        raise NotFound(f"There is no file '{request.id[:100]}'.", param="id")
    return found


async def content(request: ResourceRequest) -> Response:
    found = await retrieve(request)
    # A browser must never take a user's file for one of this server's pages.
    headers = {"x-content-type-options": "nosniff", "content-length": str(found["bytes"])}
    chunks = await store_of(request).read(found["id"])
    return StreamingResponse(chunks, 200, headers, "application/octet-stream")


async def delete(request: ResourceRequest) -> Json:
    await store_of(request).delete((await retrieve(request))["id"])
    return {"id": request.id, "object": "file", "deleted": True}


def _settings(form: FormData) -> tuple[str, int | None]:
    values: Json = {"purpose": form.get("purpose")}
    if (seconds := form.get("expires_after[seconds]")) is not None:
        number = int(seconds) if isinstance(seconds, str) and seconds.isdecimal() else seconds
        values["expires_after"] = {"anchor": form.get("expires_after[anchor]"), "seconds": number}
    purpose = (fields := Fields(values)).choice("purpose", _PURPOSES)
    usual = MAX_AGE_S if purpose == "batch" else None
    return purpose, max_age_in(fields, "expires_after") or usual


async def _chunks(file: UploadFile) -> AsyncIterator[bytes]:
    while chunk := await file.read(2**20):
        yield chunk
