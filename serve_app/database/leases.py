"""Unfinished work, which one ingress replica does at a time, and another if that one dies."""

import asyncio
import secrets
import time

import sqlalchemy as sa

from serve_app.database.connection import Database, Store, reading, writing
from serve_app.database.rows import Lease

LEASE_S = 10.0


class LeasedStore(Store):
    table: sa.Table
    only_ends: sa.ColumnElement[bool] = sa.false()
    """Which rows need nothing but closing, and so need not wait for their key's other work."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.added = asyncio.Event()
        """Set when this process has added work, so that it need not wait for the next poll."""

    @reading
    def claim(self, db: sa.Connection, most_of_one: int) -> Lease | None:
        """The work that has waited longest, of the owner that has the least of it running."""
        table, other, now = self.table, self.table.alias(), time.time()
        free = ~table.c.finished, table.c.lease_until <= now
        running = (
            sa.select(sa.func.count())
            .where(other.c.owner == table.c.owner, ~other.c.finished, other.c.lease_until > now)
            .scalar_subquery()
        )
        waiting = sa.select(table.c.id, table.c.owner).where(
            *free, (running < most_of_one) | self.only_ends
        )
        for row in db.execute(waiting.order_by(running, table.c.lease_until).limit(8)).all():
            lease = Lease(row.id, row.owner, secrets.token_hex(8))
            take = table.update().where(table.c.id == row.id, *free)
            if db.execute(take.values(lease=lease.token, lease_until=now + LEASE_S)).rowcount:
                return lease
        return None

    @writing
    def renew(self, db: sa.Connection, lease: Lease) -> bool:
        """False if the work has ended, or another replica has taken it."""
        return self._change(db, lease, lease_until=time.time() + LEASE_S)

    @writing
    def release(self, db: sa.Connection, lease: Lease, pause_s: float) -> None:
        self._change(db, lease, lease=None, lease_until=time.time() + pause_s)

    def _change(self, db: sa.Connection, held: Lease, /, **values: object) -> bool:
        """Every change that a worker makes goes through this, so a late one changes nothing."""
        columns = self.table.c
        ours = columns.id == held.id, columns.lease == held.token, ~columns.finished
        return bool(db.execute(self.table.update().where(*ours).values(values)).rowcount)
