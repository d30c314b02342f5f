"""One input run into one output, from wherever an earlier run stopped."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from serve_app.errors import BadRequest, ConfigError
from serve_app.jobs.endpoint import Endpoint
from serve_app.jobs.entries import open_input
from serve_app.jobs.exchange import Reply, Request
from serve_app.jobs.items import Item
from serve_app.jobs.journal import Journal
from serve_app.jobs.plan import Plan
from serve_app.jobs.results import result_line
from serve_app.jobs.sender import Policy, Sender
from serve_app.jobs.tally import Tally

_SYNC_S = 2


class Batch:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan = plan
        self._journal = journal
        self.tally = Tally(plan.total, plan.succeeded, plan.failed)

    async def run(self, endpoint: Endpoint, policy: Policy, note: Callable[[str], None]) -> None:
        """Returns once every item has its line. Raises DroverError if the run has to stop."""
        self.tally.start()
        try:
            async with (
                Sender[Item](endpoint, policy, note, self._plan.is_stray) as sender,
                asyncio.TaskGroup() as group,
            ):
                syncing = group.create_task(self._keep_syncing())
                await sender.send(self._requests(), self._record)
                syncing.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self._journal.sync()

    async def _requests(self) -> AsyncIterator[tuple[Item, Request]]:
        for count, item in enumerate(self._plan.pending()):
            if count % 256 == 255:
                await asyncio.sleep(0)  # Replies and signals must not wait for a long skip.
            if item is None:
                continue
            if isinstance(item.work, Request):
                yield item, item.work
            else:
                self._record(item, item.work)

    def _record(self, item: Item, outcome: Reply | BadRequest) -> None:
        self._journal.append(result_line(item, outcome))
        self.tally.count(item.line, outcome)

    async def _keep_syncing(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_S)
            await asyncio.to_thread(self._journal.sync)


@contextlib.contextmanager
def open_batch(
    source: Path, out: Path, model: str | None = None, *, retry_failed: bool = False
) -> Iterator[Batch]:
    """Checks the input against the output, and holds the output. Needs no endpoint yet."""
    with open_input(source) as entries:
        if os.path.exists(out) and source.samefile(out):  # noqa: PTH110 - never raises
            raise ConfigError(f"{out} is the input; choose another --out")
        with (
            contextlib.closing(Journal(out)) as journal,
            contextlib.closing(Plan(entries, model)) as plan,
        ):
            plan.index()
            plan.resume(journal, retry_failed=retry_failed)
            yield Batch(plan, journal)
