"""Which items of the input still need a line in the output.

Ids and digests go in a temporary database on disk, so memory does not grow with the input.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from serve_app.batch.entries import InputFile
from serve_app.batch.items import BatchItem, as_duplicate, digest, parse_item
from serve_app.batch.journal import Journal
from serve_app.batch.requests import BatchRequest, Target
from serve_app.config.temp_folder import no_room
from serve_app.errors import ConfigError, DroverError, StorageDown

MANY = 100
"""A fault that this many lines share is taken for a mistake in the command, not in the lines."""

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE items (
    number INTEGER PRIMARY KEY, line INTEGER, id BLOB UNIQUE, key BLOB UNIQUE,
    first_use INTEGER, done INTEGER DEFAULT 0
);
CREATE TABLE targets (route TEXT, model TEXT, uses INTEGER, PRIMARY KEY (route, model));
"""
_ADD = "INSERT OR IGNORE INTO items (number, line, id, key, first_use) VALUES (?, ?, ?, ?, ?)"
_COUNT = "INSERT INTO targets VALUES (?, ?, 1) ON CONFLICT DO UPDATE SET uses = uses + 1"


class BatchIndex:
    def __init__(self, source: InputFile, model: str | None) -> None:
        self._source = source
        self._model = model
        self._requests = 0
        self.total = self.succeeded = self.failed = 0
        self._db = sqlite3.connect("")  # A temporary file that even a kill cannot leave behind.

    def close(self) -> None:
        self._db.close()

    def build(self) -> Iterator[int]:
        """Reads the whole input once, so that a file that can't be used is refused early.

        It yields the count so far, so that the caller can yield to the event loop.
        """
        fault = ""
        with _database_errors():
            self._db.executescript(_SCHEMA)
            for entry in self._source:
                self.total += 1
                item = self._add(parse_item(entry, self.total, self._model), self.total)
                if isinstance(item.request, BatchRequest):
                    self._requests += 1
                    self._db.execute(_COUNT, item.request.target)
                elif not fault:
                    fault = f"line {item.line}: {item.request.message}"
                yield self.total
        if not self.total:
            raise ConfigError(f"{self._source.path} holds no requests")
        if not self._requests and self.total >= MANY:
            raise ConfigError(f"no line of {self._source.path} is a request; {fault}")

    def _add(self, item: BatchItem, number: int) -> BatchItem:
        name = _stored(item.custom_id)
        if self._db.execute(_ADD, (number, item.line, name, item.key, None)).rowcount:
            return item
        (first,) = self._db.execute("SELECT line FROM items WHERE id = ?", (name,)).fetchone()
        item = as_duplicate(item, number, first)
        self._db.execute(_ADD, (number, item.line, None, item.key, first))
        return item

    def mark_done(self, keys: Iterable[bytes]) -> None:
        with _database_errors():
            self._db.executemany("UPDATE items SET done = 1 WHERE key = ?", zip(keys))

    def resume(self, journal: Journal, *, retry_failed: bool) -> None:
        """Marks the items that have a result. An output of some other input is left unchanged."""
        dropped, related, unknown_line = False, False, None
        with _database_errors():
            for line, result, _ in journal.read():
                if result.failed and retry_failed:
                    dropped = True
                    known = "SELECT 1 FROM items WHERE key = ? OR id = ?"
                    if self._db.execute(known, (result.key, _stored(result.custom_id))).fetchone():
                        related = True
                    elif result.custom_id is not None:
                        unknown_line = unknown_line or line
                    continue
                mark_done = "UPDATE items SET done = 1 WHERE key = ? AND NOT done"
                if not self._db.execute(mark_done, (result.key,)).rowcount:
                    why = self._mismatch(result.key, result.custom_id, result.failed)
                    raise ConfigError(f"{journal.path}:{line}: {why}")
                self.failed += result.failed
                self.succeeded += not result.failed
        if unknown_line and not related and not self.succeeded:
            raise ConfigError(
                f"{journal.path}:{unknown_line}: this file holds only errors, and none is for a "
                f"request in {self._source.path}; choose another --out"
            )
        if dropped:
            journal.drop_failures()
        journal.repair_tail()

    def _mismatch(self, key: bytes, custom_id: str | None, failed: bool) -> str:
        if self._db.execute("SELECT 1 FROM items WHERE key = ?", (key,)).fetchone():
            return f"this is a second result for {custom_id!r:.200}; delete the line and run again"
        if failed:
            return (
                f"this error is for a line that {self._source.path} does not have. If you have "
                "repaired that line, add --retry-failed; otherwise choose another --out"
            )
        return (
            f"this result, for {custom_id!r:.200}, answers no request in {self._source.path}: it "
            "comes from another input or --model, or its request has been edited. Choose another "
            "--out, or delete the line to have it done again"
        )

    def pending(self) -> Iterator[BatchItem | None]:
        """Rereads the input. A done entry gives None, so the caller can yield to the event loop."""
        entries = iter(self._source)
        with _database_errors():
            rows = self._db.execute("SELECT number, key, first_use, done FROM items ORDER BY 1")
            for number, key, first_use, done in rows:
                entry = next(entries, None)
                if done:
                    yield None
                    continue
                item = parse_item(entry, number, self._model) if entry else None
                if item and first_use:
                    item = as_duplicate(item, number, first_use)
                if not item or item.key != key:
                    raise DroverError(f"{self._source.path} changed during the run")
                yield item

    def is_rare(self, target: Target) -> bool:
        """Whether so few requests use this route and model that it is likely a typo in them."""
        query = "SELECT uses FROM targets WHERE route = ? AND model = ?"
        with _database_errors():
            (uses,) = self._db.execute(query, target).fetchone()
        return bool(uses < min(MANY, self._requests))


@contextlib.contextmanager
def _database_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StorageDown(no_room(f"the input's index ({error})", _sqlite_folder())) from None


def _sqlite_folder() -> Path:
    """Where SQLite puts a temporary database. Unlike Python, it prefers /var/tmp to /tmp."""
    named = filter(None, map(os.environ.get, ("SQLITE_TMPDIR", "TMPDIR")))
    folders = (*named, "/var/tmp", "/usr/tmp", "/tmp")
    return Path(next((f for f in folders if os.access(f, os.W_OK | os.X_OK)), ".")).absolute()


def _stored(custom_id: str | None) -> bytes | None:
    return None if custom_id is None else digest(custom_id.encode())
