"""Runs an input file's requests into an output file, resuming where an earlier run stopped."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from serve_app.api.request.periodic import run_with_step
from serve_app.batch.entries import open_input
from serve_app.batch.index import BatchIndex
from serve_app.batch.items import BatchItem
from serve_app.batch.journal import Journal
from serve_app.batch.pending import send_pending
from serve_app.batch.requests import BatchReply
from serve_app.batch.results import result_line
from serve_app.batch.sender import Sender, SendLimits
from serve_app.errors import ConfigError
from serve_app.jobs.endpoint import EndpointConfig
from serve_app.jobs.http_client import HttpClient
from serve_app.jobs.progress import BatchProgress

_SYNC_S = 2


class Batch:
    def __init__(self, index: BatchIndex, journal: Journal) -> None:
        self._index = index
        self._journal = journal
        self.progress = BatchProgress(index.total, index.succeeded, index.failed)

    async def run(
        self, endpoint: EndpointConfig, limits: SendLimits, note: Callable[[str], None]
    ) -> None:
        """Returns once every item has its line. Raises DroverError if the run has to stop."""
        self.progress.start()
        async with contextlib.aclosing(HttpClient(endpoint, limits.timeout_s)) as client:
            sender = Sender(client, limits, note, self._index.is_rare)
            sending = send_pending(self._index, sender, self._record)
            await run_with_step(sending, lambda: asyncio.to_thread(self._journal.sync), _SYNC_S)
        self._journal.sync()

    def _record(self, item: BatchItem, reply: BatchReply) -> None:
        self._journal.append(result_line(item, reply))
        self.progress.count(item.line, reply)


@contextlib.contextmanager
def open_batch(
    source: Path, out: Path, model: str | None = None, *, retry_failed: bool = False
) -> Iterator[Batch]:
    """Locks the output and checks the input against it. No endpoint is needed yet."""
    with open_input(source) as entries:
        if os.path.exists(out) and source.samefile(out):  # noqa: PTH110 - never raises
            raise ConfigError(f"{out} is the input; choose another --out")
        with (
            contextlib.closing(Journal(out)) as journal,
            contextlib.closing(BatchIndex(entries, model)) as index,
        ):
            for _ in index.build():
                pass
            index.resume(journal, retry_failed=retry_failed)
            yield Batch(index, journal)
