"""/v1/files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from python_multipart.multipart import Field, File, create_form_parser
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.request.resources import ResourceRequest, as_list
from serve_app.config.temp_folder import temp_folder
from serve_app.errors import BadRequest, NotFound, StorageDown, TooLarge

if TYPE_CHECKING:
    from serve_app.database.files import FileStore

MAX_AGE_S = 30 * 86400
"""Of a batch's files, unless the request gives another."""
_PURPOSES = ("batch", "user_data", "assistants", "vision", "fine-tune", "evals")
_FORM_BYTES = 2**16
"""Room for a form's other fields and its boundaries."""
_FORM_LIMITS = {"MAX_FIELDS": 8, "MAX_FIELD_SIZE": 1024}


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
    with ExitStack() as cleanup:
        fields, file = await _form(request.limited(most + _FORM_BYTES, too_large), cleanup)
        if file.size > most:
            raise too_large
        purpose, max_age_s = _settings(fields)
        name = (file.file_name or b"upload").decode(errors="replace")[:255]
        document = await store.write(request.key.tenant, name, purpose, _chunks(file), max_age_s)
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


async def _form(request: Request, cleanup: ExitStack) -> tuple[dict[str, str], File]:
    fields: dict[str, str] = {}
    files: list[File] = []

    def on_field(field: Field) -> None:
        fields[(field.field_name or b"").decode()] = (field.value or b"").decode()

    def on_file(file: File) -> None:
        cleanup.callback(file.close)
        files.append(file)
        if len(files) > 1:
            raise ValueError("it has more than one file")

    if (kind := request.headers.get("content-type", "")).lower().startswith("multipart/form-data"):
        try:
            headers = {"Content-Type": kind.encode("latin-1")}
            parser = create_form_parser(headers, on_field, on_file, _FORM_LIMITS)
            # Serve reads a body as fast as it comes, and keeps in memory what is not taken. Writing
            # on the event loop, unlike Starlette's own parser, holds that reading back.
            async for chunk in request.stream():
                parser.write(chunk)
            parser.finalize()
        except ValueError as error:
            raise BadRequest(f"The form can't be read: {error}") from None
        except OSError as error:
            where = f"The server's temporary folder {temp_folder()}"
            raise StorageDown(f"{where} failed: {error.strerror}.", retry_after_s=5) from None
    if not (files and files[0].field_name == b"file"):
        raise BadRequest("Send a multipart form that has a 'file'.", param="file")
    return fields, files[0]


def _settings(form: dict[str, str]) -> tuple[str, int | None]:
    values: Json = {"purpose": form.get("purpose")}
    if (seconds := form.get("expires_after[seconds]")) is not None:
        number = int(seconds) if seconds.isdecimal() and len(seconds) < 20 else seconds
        values["expires_after"] = {"anchor": form.get("expires_after[anchor]"), "seconds": number}
    purpose = (fields := Fields(values)).choice("purpose", _PURPOSES)
    usual = MAX_AGE_S if purpose == "batch" else None
    return purpose, max_age_in(fields, "expires_after") or usual


async def _chunks(file: File) -> AsyncIterator[bytes]:
    file.file_object.seek(0)
    while chunk := await asyncio.to_thread(file.file_object.read, 2**20):
        yield chunk
