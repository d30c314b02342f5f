"""All the stores of one ingress."""

import asyncio
from contextlib import suppress

from serve_app.database.batches import BatchStore
from serve_app.database.connection import Database
from serve_app.database.files import FileStore
from serve_app.database.location import Location
from serve_app.database.responses import ResponseStore
from serve_app.database.usage import UsageStore
from serve_app.errors import StorageDown

PURGE_S = 60.0


class Storage:
    def __init__(self, location: Location) -> None:
        self.database = Database(location.database)
        self.usage = UsageStore(self.database)
        self.responses = ResponseStore(self.database)
        self.batches = BatchStore(self.database)
        self.files = FileStore(self.database, location.files) if location.files else None

    async def keep_purging(self) -> None:
        """In small steps, so that other transactions get their turn."""
        while True:
            for store in (self.responses, self.batches, self.files):
                with suppress(StorageDown):  # The store has logged why.
                    while store and await store.purge():
                        pass
            await asyncio.sleep(PURGE_S)
