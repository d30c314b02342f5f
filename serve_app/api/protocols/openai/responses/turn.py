"""A request's place in a stored conversation: what came before it, and whether it is kept."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Self

import orjson

from serve_app.api.body import Json, too_large
from serve_app.api.parsing import threads
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.openai.responses.items import given_items, kind_of
from serve_app.api.protocols.openai.responses.request import ResponseRequest
from serve_app.api.request.stages import ApiRequest
from serve_app.database.rows import new_id
from serve_app.errors import StorageDown

if TYPE_CHECKING:
    from serve_app.database.responses import ResponseStore

NOT_FOUND = "previous_response_not_found"
_OWN = ("store", "background", "previous_response_id")


@dataclass(frozen=True)
class Turn:
    request: ApiRequest
    fields: Fields
    """The request's, with the whole conversation as its `input`."""
    items: list[Json]
    """Its own input, with references replaced by their items."""
    previous_id: str | None = None
    store: "ResponseStore | None" = None
    """None unless it is to be kept."""
    must_store: bool = False
    background: bool = False

    @classmethod
    async def read(cls, request: ApiRequest, fields: Fields) -> Self:
        if not (storage := request.service.storage):
            return cls(request, fields, [])
        store, background = storage.responses, fields.flag("background")
        must_store = fields.flag("store", background)
        if background and not must_store:
            raise fields.bad("store", "can't be false for a response in the background")
        stores = must_store or fields.flag("store", request.config.store_responses)
        if stores and not must_store and storage.database.trouble:
            stores = False
            fields.ignore("store")

        values = {name: value for name, value in fields.values.items() if name not in _OWN}
        items = await _dereferenced(store, request, fields)
        previous_id = fields.text("previous_response_id") or None
        earlier = await _conversation(store, request, fields, previous_id) if previous_id else []
        if earlier or isinstance(fields.get("input"), list):
            values["input"] = earlier + items
        kept = store if stores else None
        return cls(
            request, fields.derived(values), items, previous_id, kept, must_store, background
        )

    async def parse(self, **repeated: object) -> ResponseRequest:
        parse = partial(ResponseRequest.parse, self.fields, self.request.config)
        asked = await threads.parsed(self.fields.values, parse)
        own = {"store": bool(self.store), "previous_response_id": self.previous_id}
        return replace(asked, repeated=asked.repeated | own | repeated)

    async def keep(self, response: Json, request: Json | None = None) -> Json:
        """With a `request`, the response is yet to be generated."""
        if not self.store:
            return response
        owner, max_age_s = self.request.key.tenant, self.request.config.responses_max_age_s
        add = partial(self.store.add, owner, response, max_age_s=max_age_s, request=request)
        try:
            if not await add(_with_ids(self.items), self.previous_id):
                # The turn before it was deleted meanwhile, so this one holds all of the input.
                await add(_with_ids(given_items(self.fields)), None)
        except StorageDown:
            if self.must_store:
                raise
            self.fields.ignore("store")
            return response | {"store": False}
        return response


def _with_ids(items: list[Json]) -> list[Json]:
    return [
        item if item.get("id") and isinstance(item["id"], str) else item | {"id": new_id("item_")}
        for item in items
    ]


async def _conversation(
    store: "ResponseStore", request: ApiRequest, fields: Fields, previous_id: str
) -> list[Json]:
    owner = request.key.tenant
    previous = await store.get(owner, previous_id)
    if previous and not previous.finished:
        raise fields.bad("previous_response_id", "names a response that is still being generated")
    if not (turns := previous and await store.turns(owner, previous_id)):
        advice = "was not stored, or has expired; send `store: true` with each turn"
        raise fields.bad("previous_response_id", f"names a response that {advice}", code=NOT_FOUND)
    items = list(chain.from_iterable(given + output for given, output in turns))
    _hold(request, len(orjson.dumps(items)))
    return items


async def _dereferenced(store: "ResponseStore", request: ApiRequest, fields: Fields) -> list[Json]:
    items = given_items(fields)
    given = fields.derived({"input": items}).children("input", request.config.limits.max_inputs)
    references = {n: item for n, item in enumerate(given) if kind_of(item) == "item_reference"}
    if not references:
        return items
    ids = [item.text("id", None) for item in references.values()]
    found, size = await store.output_items(request.key.tenant, ids), 0
    for place, reference in references.items():
        if not (item := found.get(reference.text("id"))):
            raise reference.bad("id", "names no output of a stored response; send the item itself")
        items[place] = item
        if (size := size + len(orjson.dumps(item))) > request.config.limits.max_body:
            break
    _hold(request, size)
    return items


def _hold(request: ApiRequest, size: int) -> None:
    """What is read from the database counts against the limits as a body does."""
    if size > request.config.limits.max_body:
        raise too_large(request.config.limits)
    request.service.buffer(size)
    request.cleanup.callback(request.service.buffer, -size)
