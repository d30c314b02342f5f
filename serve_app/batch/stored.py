"""Runs the batches of /v1/batches in the ingress. A kill at any point loses no stored result."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from serve_app.api.body import Json
from serve_app.api.protocol import ApiProtocol, Route
from serve_app.api.protocols.openai.batches import MAX_REQUESTS
from serve_app.api.request.leased import work_through
from serve_app.api.request.periodic import run_with_step
from serve_app.api.request.service import Service
from serve_app.batch.entries import InputFile
from serve_app.batch.index import BatchIndex
from serve_app.batch.inside_client import InsideClient
from serve_app.batch.items import BatchItem
from serve_app.batch.pending import pending_items, send_pending
from serve_app.batch.requests import BatchReply, Outcome
from serve_app.batch.results import result_line
from serve_app.batch.sender import Sender, SendLimits
from serve_app.config.temp_folder import temporary_file, writing_temp
from serve_app.database.rows import BatchResult, Lease
from serve_app.errors import ConfigError, DroverError, StorageDown, TooManyRequests, Unauthorized

if TYPE_CHECKING:
    from serve_app.database.batches import BatchStore
    from serve_app.database.files import FileStore

logger = logging.getLogger("drover.ingress")
AT_ONCE = 4
"""Batches in one ingress replica."""
SAVE_S = 0.25
_UNANSWERED = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request was answered."),
    "failed": ("batch_failed", "The batch failed before this request was answered."),
    "expired": ("batch_expired", "The batch's time ran out before this request was answered."),
}


def with_batches(protocols: Sequence[ApiProtocol]) -> list[ApiProtocol]:
    """Adds the worker that sends batches to these protocols' routes."""
    routes = {r.path: r for each in protocols for r in each.routes if isinstance(r, Route)}
    return [*protocols, ApiProtocol((), workers=(partial(_work, routes),))]


async def _work(routes: Mapping[str, Route], service: Service) -> None:
    if not (storage := service.storage) or not (files := storage.files):
        return

    async def run(lease: Lease) -> None:
        if batch := await storage.batches.get(lease.owner, lease.id):
            client = InsideClient(service, lease.owner, routes[batch["endpoint"]])
            await _Run(service, storage.batches, files, lease, batch).to_its_end(client)

    await work_through(storage.batches, run, AT_ONCE)


class _Run:
    """One attempt at a batch. An error that leaves it puts the batch aside for a while."""

    def __init__(
        self, service: Service, store: "BatchStore", files: "FileStore", lease: Lease, batch: Json
    ) -> None:
        self._service, self._store, self._files = service, store, files
        self._lease, self._batch = lease, batch
        self._unsaved: list[BatchResult] = []
        self._has_succeeded = bool(batch["request_counts"]["completed"])

    async def to_its_end(self, client: InsideClient) -> None:
        with ExitStack() as cleanup:
            index = None
            try:
                index = await self._index(cleanup)
                await self._enter("in_progress")
                ending = await self._stopped() or await self._send(index, client)
            except DroverError as error:
                if not (self._is_final(error) or await self._stopped()):
                    raise
                fault = {"code": error.code, "message": error.message, "param": None, "line": None}
                self._batch["errors"] = {"object": "list", "data": [fault]}
                ending = "failed"
            if index and ending:
                await self._close_unanswered(index, ending)
        await self._finish(ending or "completed")

    def _is_final(self, error: DroverError) -> bool:
        if isinstance(error, Unauthorized):
            return not self._service.keys.file_is_unusable()  # It will be mended.
        # A model that has answered before is waited for.
        return not (isinstance(error, StorageDown | TooManyRequests) or self._has_succeeded)

    async def _index(self, cleanup: ExitStack) -> BatchIndex:
        file_id = self._batch["input_file_id"]
        what = f"a copy of {file_id}"
        copy = cleanup.enter_context(temporary_file(what))
        with writing_temp(what):
            async for chunk in await self._files.read(file_id):
                await asyncio.to_thread(copy.write, chunk)
            copy.flush()
        try:
            index = cleanup.enter_context(closing(BatchIndex(InputFile(Path(file_id), copy), None)))
            for count in index.build():
                if count > MAX_REQUESTS:
                    raise ConfigError(f"{file_id} has over {MAX_REQUESTS:,} requests; divide it")
                await asyncio.sleep(0)
        except ConfigError as error:
            raise DroverError(error.message, code="invalid_batch_file") from None
        index.mark_done(await self._store.answered(self._lease.id))
        self._batch["request_counts"]["total"] = index.total
        return index

    async def _enter(self, status: str) -> None:
        self._batch["status"] = status
        self._batch[f"{status}_at"] = self._batch[f"{status}_at"] or int(time.time())
        await self._store.update(self._lease, self._batch)

    async def _stopped(self) -> str | None:
        if await self._store.is_cancelled(self._lease.id):
            return "cancelled"
        return "expired" if time.time() >= self._batch["expires_at"] else None

    async def _send(self, index: BatchIndex, client: InsideClient) -> str | None:
        """Returns why it stopped early, if it did."""
        note = partial(logger.debug, "%s is %s", self._lease.id)
        # No one is there to mend the file, so a model that is unknown fails only its own lines.
        sender = Sender(client, SendLimits(), note, is_rare=lambda _: True)

        async def save() -> str | None:
            await self._save()
            return await self._stopped()

        try:
            return await run_with_step(send_pending(index, sender, self._record), save, SAVE_S)
        finally:
            await self._save()

    def _record(self, item: BatchItem, reply: BatchReply) -> None:
        failed = reply.outcome is not Outcome.DONE
        self._has_succeeded |= not failed
        self._unsaved.append(BatchResult(item.line, item.key, failed, result_line(item, reply)))

    async def _save(self) -> None:
        if results := self._unsaved[:]:
            await self._store.add_results(self._lease, results)
            del self._unsaved[: len(results)]

    async def _close_unanswered(self, index: BatchIndex, ending: str) -> None:
        code, message = _UNANSWERED[ending]
        index.mark_done(await self._store.answered(self._lease.id))
        async for item in pending_items(index):
            self._record(item, BatchReply(Outcome.INVALID, code=code, message=message))
            if len(self._unsaved) >= 1000:
                await self._save()
        await self._save()

    async def _finish(self, ending: str) -> None:
        batch, outputs = self._batch, []
        if ending != "failed":
            await self._enter("finalizing")
        max_age_s = batch["output_expires_after"]["seconds"]
        for kind, count in (("output", "completed"), ("error", "failed")):
            batch["request_counts"][count] = 0
            if await self._store.results(self._lease.id, kind == "error", None):
                name, lines = f"{self._lease.id}_{kind}.jsonl", self._lines(count)
                outputs.append(
                    await self._files.write(
                        self._lease.owner, name, "batch_output", lines, max_age_s
                    )
                )
                batch[f"{kind}_file_id"] = outputs[-1]["id"]
        batch |= {"status": ending, f"{ending}_at": int(time.time())}
        await self._store.finish(self._lease, batch, outputs)
        logger.info("%s has ended as %s: %s", self._lease.id, ending, batch["request_counts"])

    async def _lines(self, count: str) -> AsyncIterator[bytes]:
        last = None
        while results := await self._store.results(self._lease.id, count == "failed", last):
            self._batch["request_counts"][count] += len(results)
            last = results[-1]
            yield b"".join(result.text for result in results)
