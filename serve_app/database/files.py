"""Stored files: a row for each, and its bytes on any file system that fsspec knows."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
import orjson
import sqlalchemy as sa

from serve_app.database.connection import Database, Store, named, paged, reading, writing
from serve_app.database.rows import Json, Page, new_id
from serve_app.database.tables import batches, files
from serve_app.errors import StorageDown

logger = logging.getLogger("drover.database")
T = TypeVar("T")
CHUNK = 2**20
_ABANDONED_S = 86400
"""A file that was never published, because its writer was killed, is removed after this."""


class FileStore(Store):
    def __init__(self, database: Database, folder: str) -> None:
        super().__init__(database)
        self._folder = folder

    async def write(
        self,
        owner: str,
        name: str,
        purpose: str,
        chunks: AsyncIterable[bytes],
        max_age_s: int | None,
    ) -> Json:
        """Returns OpenAI's file object. No one sees the file until that is published."""
        file_id, size = new_id("file-"), 0
        await self._reserve(owner, file_id, purpose)
        try:
            file = await self._do(self._create, file_id)
            try:
                async for chunk in chunks:
                    size += await self._do(file.write, chunk)
            finally:
                await self._do(file.close)
        except Exception:
            with suppress(StorageDown):
                await self._remove([file_id])
            raise
        now = int(time.time())
        return {
            "id": file_id,
            "object": "file",
            "bytes": size,
            "created_at": now,
            "expires_at": max_age_s and now + max_age_s,
            "filename": name,
            "purpose": purpose,
            "status": "processed",
        }

    async def read(self, file_id: str) -> AsyncIterator[bytes]:
        """Opens the file before it returns, so that a failure comes before a reply has begun."""
        file: IO[bytes] = await self._do(lambda: self._system.open(self._path(file_id), "rb"))

        async def chunks() -> AsyncIterator[bytes]:
            with file:
                while chunk := await self._do(file.read, CHUNK):
                    yield chunk

        return chunks()

    @writing
    def publish(self, db: sa.Connection, document: Json) -> None:
        publish(db, document)

    @reading
    def get(self, db: sa.Connection, owner: str, file_id: str) -> Json | None:
        data = db.scalar(_visible(owner).where(named(files.c.id, file_id)))
        return orjson.loads(data) if data else None

    @reading
    def page(self, db: sa.Connection, owner: str, page: Page, purpose: str) -> list[Json]:
        query = _visible(owner).where(named(files.c.purpose, purpose) if purpose else sa.true())
        return [orjson.loads(data) for data in db.scalars(paged(query, files.c.id, page))]

    async def delete(self, file_id: str) -> None:
        """The bytes of a batch's input stay until the batch has ended."""
        await self._hide(file_id)
        await self.purge()

    async def purge(self) -> bool:
        """Removes some of what has expired, and returns whether there may be more."""
        if spent := await self._expired():
            await self._remove(spent)
        return bool(spent)

    async def _remove(self, ids: Sequence[str]) -> None:
        def remove() -> None:
            for file_id in ids:
                with suppress(FileNotFoundError):
                    self._system.rm_file(self._path(file_id))

        await self._do(remove)
        await self._forget(ids)

    @writing
    def _reserve(self, db: sa.Connection, owner: str, file_id: str, purpose: str) -> None:
        row = {"id": file_id, "owner": owner, "purpose": purpose}
        db.execute(files.insert().values(row | {"expires_at": time.time() + _ABANDONED_S}))

    @writing
    def _hide(self, db: sa.Connection, file_id: str) -> None:
        db.execute(files.update().where(files.c.id == file_id).values(expires_at=0))

    @reading
    def _expired(self, db: sa.Connection) -> Sequence[str]:
        needed = sa.exists().where(batches.c.input_file_id == files.c.id, ~batches.c.finished)
        query = sa.select(files.c.id).where(files.c.expires_at <= time.time(), ~needed)
        return db.scalars(query.order_by(files.c.expires_at).limit(100)).all()

    @writing
    def _forget(self, db: sa.Connection, ids: Sequence[str]) -> None:
        db.execute(files.delete().where(files.c.id.in_(ids)))

    @cached_property
    def _system(self) -> Any:
        return fsspec.url_to_fs(self._folder)[0]

    def _path(self, file_id: str) -> str:
        return f"{self._folder}/{file_id}"

    def _create(self, file_id: str) -> IO[bytes]:
        if "://" not in self._folder:
            Path(self._folder).mkdir(0o700, parents=True, exist_ok=True)
        # Object stores hold a whole block in memory, and their default is ten times this.
        file: IO[bytes] = self._system.open(self._path(file_id), "wb", block_size=5 * CHUNK)
        return file

    async def _do(self, work: Callable[..., T], *args: object) -> T:
        try:
            return await asyncio.to_thread(work, *args)
        except Exception as error:  # Each file system has errors of its own.
            logger.error("The stored files can't be used: %r", error)
            raise StorageDown(
                "The stored files can't be used now; the server's log says why.", retry_after_s=5
            ) from None


def publish(db: sa.Connection, document: Json) -> None:
    values = {"document": orjson.dumps(document), "expires_at": document["expires_at"] or math.inf}
    db.execute(files.update().where(files.c.id == document["id"]).values(values))


def _visible(owner: str) -> Any:
    return sa.select(files.c.document).where(
        files.c.owner == owner, files.c.document.is_not(None), files.c.expires_at > time.time()
    )
