"""Batches, and their results until those are written to files."""

import time
from collections.abc import Sequence
from typing import Any

import orjson
import sqlalchemy as sa

from serve_app.database import files
from serve_app.database.connection import insert, named, paged, reading, writing
from serve_app.database.leases import LeasedStore
from serve_app.database.rows import BatchResult, Json, Lease, Page
from serve_app.database.tables import batch_results, batches

_PAGE_BYTES = 4 * 2**20


class BatchStore(LeasedStore):
    """A batch is stored as OpenAI's object, which only the holder of its lease changes."""

    table = batches
    only_ends = batches.c.cancelling_at.is_not(None)

    @writing
    def add(self, db: sa.Connection, owner: str, batch: Json) -> None:
        row = {"id": batch["id"], "owner": owner, "input_file_id": batch["input_file_id"]}
        waiting = {"finished": False, "lease_until": time.time(), "document": orjson.dumps(batch)}
        db.execute(batches.insert().values(row | waiting))

    @reading
    def get(self, db: sa.Connection, owner: str, batch_id: str) -> Json | None:
        return _get(db, owner, batch_id)

    @reading
    def page(self, db: sa.Connection, owner: str, page: Page) -> list[Json]:
        query = paged(sa.select(batches).where(batches.c.owner == owner), batches.c.id, page)
        return [_current(db, row) for row in db.execute(query).all()]

    @writing
    def cancel(self, db: sa.Connection, owner: str, batch_id: str) -> Json | None:
        going = ~batches.c.finished, batches.c.cancelling_at.is_(None), batches.c.owner == owner
        change = batches.update().where(named(batches.c.id, batch_id), *going)
        # A batch that was put aside must not wait out its pause.
        until = sa.case((batches.c.lease.is_(None), 0), else_=batches.c.lease_until)
        db.execute(change.values(cancelling_at=int(time.time()), lease_until=until))
        return _get(db, owner, batch_id)

    @reading
    def is_cancelled(self, db: sa.Connection, batch_id: str) -> bool:
        return bool(db.scalar(sa.select(batches.c.cancelling_at).where(batches.c.id == batch_id)))

    @writing
    def update(self, db: sa.Connection, lease: Lease, batch: Json) -> None:
        self._change(db, lease, document=orjson.dumps(batch))

    @writing
    def add_results(self, db: sa.Connection, lease: Lease, results: Sequence[BatchResult]) -> None:
        """A request keeps the first result that it got."""
        if self._change(db, lease, lease=lease.token):
            rows = [result._asdict() | {"batch_id": lease.id} for result in results]
            db.execute(insert(db, batch_results).on_conflict_do_nothing(), rows)

    @reading
    def results(
        self, db: sa.Connection, batch_id: str, failed: bool, after: BatchResult | None
    ) -> list[BatchResult]:
        """The next few, in the input's order."""
        columns = batch_results.c
        place = columns.line, columns.key
        wanted = [columns.batch_id == batch_id, columns.failed == failed]
        if after:
            wanted.append(sa.tuple_(*place) > (after.line, after.key))
        sizes = sa.select(sa.func.length(columns.text)).where(*wanted).order_by(*place)
        count = total = 0
        for size in db.scalars(sizes.limit(1000)).all():
            count, total = count + (total < _PAGE_BYTES), total + size
        query = sa.select(*place, columns.failed, columns.text).where(*wanted).order_by(*place)
        return [BatchResult(*row) for row in db.execute(query.limit(count))]

    @reading
    def answered(self, db: sa.Connection, batch_id: str) -> Sequence[bytes]:
        query = sa.select(batch_results.c.key).where(batch_results.c.batch_id == batch_id)
        return db.scalars(query).all()

    @writing
    def finish(self, db: sa.Connection, lease: Lease, batch: Json, outputs: list[Json]) -> None:
        """The batch ends and its files appear in one step."""
        if self._change(db, lease, document=orjson.dumps(batch), finished=True):
            for document in outputs:
                files.publish(db, document)

    @reading
    def purge(self, db: sa.Connection) -> bool:
        """Removes some results that are in files now, and returns whether there may be more."""
        columns = batch_results.c
        key = sa.tuple_(*batch_results.primary_key)
        has_results = sa.exists().where(columns.batch_id == batches.c.id)
        ended = sa.select(batches.c.id).where(batches.c.finished, has_results).limit(1)
        if not (batch_id := db.scalar(ended)):
            return False
        some = sa.select(*batch_results.primary_key).where(columns.batch_id == batch_id).limit(1000)
        db.execute(batch_results.delete().where(key.in_(some)))
        return True


def _get(db: sa.Connection, owner: str, batch_id: str) -> Json | None:
    query = sa.select(batches).where(named(batches.c.id, batch_id), batches.c.owner == owner)
    row = db.execute(query).first()
    return _current(db, row) if row else None


def _current(db: sa.Connection, row: Any) -> Json:
    batch: Json = orjson.loads(row.document) | {"cancelling_at": row.cancelling_at}
    if not row.finished:
        columns = batch_results.c
        query = sa.select(columns.failed, sa.func.count()).where(columns.batch_id == row.id)
        for failed, count in db.execute(query.group_by(columns.failed)):
            batch["request_counts"]["failed" if failed else "completed"] = count
        if row.cancelling_at:
            batch["status"] = "cancelling"
    return batch
