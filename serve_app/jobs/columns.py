"""Callables that add a completion or embedding column to a pyarrow table."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import orjson
import pyarrow as pa

from serve_app.batch.requests import BatchReply, BatchRequest, Outcome
from serve_app.batch.sender import Sender, SendLimits
from serve_app.errors import ConfigError
from serve_app.jobs.endpoint import EndpointConfig
from serve_app.jobs.http_client import HttpClient

logger = logging.getLogger(__name__)

_GROUP = 16
"""Texts in one embedding request. Embedding one is quicker than relaying a request."""
Cell = tuple[Any, str | None]
"""A row's value and its error message, one of which is None."""


@dataclass(frozen=True)
class _Column:
    endpoint: EndpointConfig
    model: str
    column: str
    output: str
    params: Mapping[str, Any] = field(default_factory=dict)

    def _values(self, batch: pa.Table) -> list[Any]:
        names = batch.column_names
        if self.column not in names:
            raise ConfigError(f"there is no column '{self.column}'; the columns are {names}")
        for name in (self.output, f"{self.output}_error"):
            if name in names:
                raise ConfigError(f"there is already a column '{name}'; choose another `output`")
        values: list[Any] = batch.column(self.column).to_pylist()
        return values

    def _request(self, route: str, fields: Mapping[str, Any]) -> BatchRequest:
        body = {**self.params, "model": self.model, **fields}
        return BatchRequest("POST", route, self.model, orjson.dumps(body))

    def _send(self, requests: Mapping[int, BatchRequest]) -> dict[int, BatchReply]:
        replies: dict[int, BatchReply] = {}

        async def each() -> AsyncIterator[tuple[int, BatchRequest]]:
            for tagged in requests.items():
                yield tagged

        async def send() -> None:
            note_once, limits = cache(logger.warning), SendLimits()
            async with aclosing(HttpClient(self.endpoint, limits.timeout_s)) as client:
                await Sender(client, limits, note_once).send(each(), replies.__setitem__)

        if requests:
            asyncio.run(send())
        return replies

    def _extended(self, batch: pa.Table, cells: Sequence[Cell], kind: pa.DataType) -> pa.Table:
        # The types are explicit, so that a block with no errors has the same schema as any other.
        batch = batch.append_column(self.output, pa.array([cell[0] for cell in cells], kind))
        errors = pa.array([cell[1] for cell in cells], pa.string())
        return batch.append_column(f"{self.output}_error", errors)

    def _unusable(self, value: object, wanted: str) -> Cell:
        found = "null" if value is None else type(value).__name__
        return None, f"'{self.column}' is {found} in this row, and not {wanted}."


@dataclass(frozen=True)
class Completions(_Column):
    system: str | None = None
    chat: bool = True

    def __call__(self, batch: pa.Table) -> pa.Table:
        values = self._values(batch)
        replies = self._send(
            {row: r for row, value in enumerate(values) if (r := self._ask(value))}
        )
        cells = [
            _text(replies[row]) if row in replies else self._unusable(value, "text or messages")
            for row, value in enumerate(values)
        ]
        return self._extended(batch, cells, pa.string())

    def _ask(self, value: object) -> BatchRequest | None:
        if isinstance(value, str):
            if not self.chat:
                return self._request("/v1/completions", {"prompt": value})
            value = [{"role": "user", "content": value}]
        if not isinstance(value, list):
            return None
        system = [{"role": "system", "content": self.system}] if self.system else []
        try:
            return self._request("/v1/chat/completions", {"messages": system + value})
        except orjson.JSONEncodeError:
            return None


@dataclass(frozen=True)
class Embeddings(_Column):
    def __call__(self, batch: pa.Table) -> pa.Table:
        values = self._values(batch)
        cells = [self._unusable(value, "text") for value in values]
        rows = [row for row, value in enumerate(values) if isinstance(value, str)]
        groups = [rows[start : start + _GROUP] for start in range(0, len(rows), _GROUP)]
        while groups:
            asked, groups = groups, []
            texts = ([values[row] for row in group] for group in asked)
            requests = (self._request("/v1/embeddings", {"input": each}) for each in texts)
            for position, reply in self._send(dict(enumerate(requests))).items():
                group = asked[position]
                if reply.outcome is Outcome.DONE:
                    for entry in reply.body["data"]:
                        cells[group[entry["index"]]] = entry["embedding"], None
                elif len(group) > 1:
                    groups += [[row] for row in group]  # Only the text at fault should fail.
                else:
                    cells[group[0]] = None, reply.message
        return self._extended(batch, cells, pa.list_(pa.float32()))


def _text(reply: BatchReply) -> Cell:
    if reply.outcome is not Outcome.DONE:
        return None, reply.message
    choice = reply.body["choices"][0]
    text = choice["message"].get("content") if "message" in choice else choice["text"]
    return text or "", None
