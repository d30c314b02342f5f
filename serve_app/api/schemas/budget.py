"""The limits on one request's schemas."""

import orjson

MOST_BYTES = 4 * 2**20
MOST_PARTS = 100_000


class TooBig(Exception):
    """The message says which limit was passed."""


class Budget:
    """Parts are counted as they are read and written, since references and tuples copy them."""

    def __init__(self) -> None:
        self._bytes, self._parts = MOST_BYTES, float(MOST_PARTS)

    def admit(self, schema: object) -> None:
        self._bytes -= len(orjson.dumps(schema))
        if self._bytes < 0:
            raise TooBig(f"has over {MOST_BYTES // 2**20} MiB of JSON schema")

    def spend(self, parts: float) -> None:
        self._parts -= parts
        if self._parts < 0:
            raise TooBig(f"has over {MOST_PARTS:,} parts of JSON schema")
