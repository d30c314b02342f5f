"""Gets a reply for each item of an index that has none yet."""

import asyncio
from collections.abc import AsyncIterator, Callable

from serve_app.batch.index import BatchIndex
from serve_app.batch.items import BatchItem
from serve_app.batch.requests import BatchReply, BatchRequest, Outcome
from serve_app.batch.sender import Sender

Record = Callable[[BatchItem, BatchReply], None]


async def pending_items(index: BatchIndex) -> AsyncIterator[BatchItem]:
    for count, item in enumerate(index.pending()):
        if count % 256 == 255:
            await asyncio.sleep(0)  # Handle replies and signals while skipping done items.
        if item:
            yield item


async def send_pending(index: BatchIndex, sender: Sender, record: Record) -> None:
    """Raises DroverError if the run has to stop."""

    async def requests() -> AsyncIterator[tuple[BatchItem, BatchRequest]]:
        async for item in pending_items(index):
            if isinstance(item.request, BatchRequest):
                yield item, item.request
            else:
                code, message = item.request.code, item.request.message
                record(item, BatchReply(Outcome.INVALID, code=code, message=message))

    await sender.send(requests(), record)
