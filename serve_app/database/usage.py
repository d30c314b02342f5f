"""Usage by day, key and model."""

from collections.abc import Mapping
from datetime import date

import sqlalchemy as sa

from serve_app.database.connection import Store, insert, reading, writing
from serve_app.database.rows import Usage, UsageGroup
from serve_app.database.tables import usage


class UsageStore(Store):
    """Each ingress process writes its own running totals, so a repeated write counts once."""

    @writing
    def write(self, db: sa.Connection, writer: str, totals: Mapping[UsageGroup, Usage]) -> None:
        new = insert(db, usage)
        db.execute(
            new.on_conflict_do_update(
                index_elements=list(usage.primary_key),
                set_={name: new.excluded[name] for name in Usage._fields},
                where=usage.c.requests < new.excluded.requests,
            ),
            [g._asdict() | used._asdict() | {"writer": writer} for g, used in totals.items()],
        )

    @reading
    def read(self, db: sa.Connection, first_day: date, but: str = "") -> dict[UsageGroup, Usage]:
        """The sums of all writers `but` one."""
        groups = [usage.c[name] for name in UsageGroup._fields]
        query = sa.select(*groups, *(sa.func.sum(usage.c[name]) for name in Usage._fields))
        rows = db.execute(
            query.where(usage.c.day >= first_day, usage.c.writer != but).group_by(*groups)
        )
        return {UsageGroup(*row[:3]): Usage(*map(int, row[3:])) for row in rows}
