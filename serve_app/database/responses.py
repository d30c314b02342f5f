"""Stored responses. Each holds only its own turn, and names the one before it."""

import time
from collections.abc import Collection, Sequence

import orjson
import sqlalchemy as sa

from serve_app.database.connection import insert, named, reading, writing
from serve_app.database.leases import LeasedStore
from serve_app.database.rows import Json, Lease, StoredResponse
from serve_app.database.tables import response_events, response_items, responses

_PURGED_AT_ONCE = 500


class ResponseStore(LeasedStore):
    table = responses

    @writing
    def add(
        self,
        db: sa.Connection,
        owner: str,
        response: Json,
        items: list[Json],
        previous_id: str | None,
        max_age_s: float,
        request: Json | None = None,
    ) -> bool:
        """With a `request`, it is yet to be generated. False if the turn before it has gone."""
        if previous_id and not db.scalar(
            sa.select(sa.exists().where(responses.c.id == previous_id))
        ):
            return False
        row = {
            "id": response["id"],
            "owner": owner,
            "finished": request is None,
            "lease_until": time.time(),
            "expires_at": time.time() + max_age_s,
            "previous_id": previous_id,
            "streamed": bool(request and request.get("stream")),
            "input": orjson.dumps(items),
            "response": orjson.dumps(response),
            "request": request and orjson.dumps(request),
        }
        db.execute(responses.insert().values(row))
        _index_items(db, response)
        return True

    @reading
    def get(self, db: sa.Connection, owner: str, response_id: str) -> StoredResponse | None:
        return _get(db, owner, response_id)

    @reading
    def turns(
        self, db: sa.Connection, owner: str, response_id: str
    ) -> list[tuple[list[Json], list[Json]]] | None:
        """The input and output of each turn up to this one. None unless all of them are there."""
        first = sa.select(responses.c.id, responses.c.previous_id, sa.literal(0).label("back"))
        chain = first.where(*_visible(owner, response_id)).cte(recursive=True)
        earlier = responses.alias()
        chain = chain.union_all(
            sa.select(earlier.c.id, earlier.c.previous_id, chain.c.back + 1).where(
                earlier.c.id == chain.c.previous_id
            )
        )
        query = sa.select(responses.c.previous_id, responses.c.input, responses.c.response)
        rows = db.execute(
            query.join(chain, chain.c.id == responses.c.id).order_by(chain.c.back.desc())
        ).all()
        if not rows or rows[0].previous_id:
            return None
        return [(orjson.loads(row.input), orjson.loads(row.response)["output"]) for row in rows]

    @reading
    def output_items(self, db: sa.Connection, owner: str, ids: Collection[str]) -> dict[str, Json]:
        """The items of every response that holds one of these, by id."""
        plain = [each for each in ids if each.isascii() and each.isprintable()]
        holders = sa.select(response_items.c.response_id).where(response_items.c.id.in_(plain))
        query = sa.select(responses.c.response).where(responses.c.id.in_(holders), *_live(owner))
        found = (orjson.loads(data)["output"] for data in db.scalars(query))
        return {item["id"]: item for output in found for item in output}

    @reading
    def events(self, db: sa.Connection, response_id: str, after: int) -> Sequence[bytes]:
        columns = response_events.c
        query = sa.select(columns.event).where(
            columns.response_id == response_id, columns.number > after
        )
        return db.scalars(query.order_by(columns.number).limit(1000)).all()

    @reading
    def event_count(self, db: sa.Connection, response_id: str) -> int:
        count = sa.select(sa.func.count()).where(response_events.c.response_id == response_id)
        return db.scalar(count) or 0

    @writing
    def cancel(self, db: sa.Connection, owner: str, response_id: str) -> StoredResponse | None:
        if found := _get(db, owner, response_id):
            cancelled = orjson.dumps(found.response | {"status": "cancelled"})
            change = responses.update().where(responses.c.id == response_id, ~responses.c.finished)
            db.execute(change.values(finished=True, request=None, response=cancelled))
        return _get(db, owner, response_id)

    @writing
    def delete(self, db: sa.Connection, owner: str, response_id: str) -> bool:
        """Its text stays only for as long as a later turn needs it."""
        hide = responses.update().where(*_visible(owner, response_id))
        found = db.execute(hide.values(expires_at=0, finished=True)).rowcount
        _purge(db)
        return bool(found)

    @reading
    def purge(self, db: sa.Connection) -> bool:
        """Removes some of what has expired, and returns whether there may be more."""
        return _purge(db)

    @reading
    def unfinished(self, db: sa.Connection, owner: str) -> int:
        count = sa.select(sa.func.count()).where(responses.c.owner == owner, ~responses.c.finished)
        return db.scalar(count) or 0

    @reading
    def work(self, db: sa.Connection, lease: Lease) -> tuple[Json, Json] | None:
        """The request, with its input, and the response so far."""
        query = sa.select(responses).where(responses.c.id == lease.id, ~responses.c.finished)
        if not (row := db.execute(query).first()):
            return None
        request = orjson.loads(row.request) | {"input": orjson.loads(row.input)}
        return request, orjson.loads(row.response)

    @writing
    def advance(
        self, db: sa.Connection, lease: Lease, response: Json | None, events: list[Json]
    ) -> None:
        """A status other than `in_progress` finishes it."""
        changes: Json = {"lease": lease.token}
        if response:
            changes["response"] = orjson.dumps(response)
            if response["status"] != "in_progress":
                changes |= {"finished": True, "request": None}
        if not self._change(db, lease, **changes):
            return
        if response:
            _index_items(db, response)
        rows = [
            {"response_id": lease.id, "number": e["sequence_number"], "event": orjson.dumps(e)}
            for e in events
        ]
        if rows:
            db.execute(insert(db, response_events).on_conflict_do_nothing(), rows)


def _live(owner: str) -> tuple[sa.ColumnElement[bool], ...]:
    return responses.c.owner == owner, responses.c.expires_at > time.time()


def _visible(owner: str, response_id: str) -> tuple[sa.ColumnElement[bool], ...]:
    return named(responses.c.id, response_id), *_live(owner)


def _get(db: sa.Connection, owner: str, response_id: str) -> StoredResponse | None:
    query = sa.select(responses.c.response, responses.c.finished, responses.c.streamed)
    row = db.execute(query.where(*_visible(owner, response_id))).first()
    return StoredResponse(orjson.loads(row.response), row.finished, row.streamed) if row else None


def _index_items(db: sa.Connection, response: Json) -> None:
    if rows := [{"id": item["id"], "response_id": response["id"]} for item in response["output"]]:
        db.execute(insert(db, response_items).on_conflict_do_nothing(), rows)


def _purge(db: sa.Connection) -> bool:
    """Works back from the ends of conversations."""
    later, left = responses.alias(), _PURGED_AT_ONCE
    needed = sa.exists().where(later.c.previous_id == responses.c.id)
    spent = sa.select(responses.c.id, responses.c.previous_id).where(
        responses.c.expires_at <= time.time(), ~needed
    )
    rows = db.execute(spent.order_by(responses.c.expires_at).limit(left)).all()
    while rows and left > 0:
        db.execute(responses.delete().where(responses.c.id.in_([row.id for row in rows])))
        left -= len(rows)
        rows = db.execute(spent.where(responses.c.id.in_([r.previous_id for r in rows]))).all()
    return left <= 0
