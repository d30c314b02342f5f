"""Drover's records in Ray's key-value store, which needs no process and outlives the controller.

Every call blocks, so asynchronous code makes it in a thread.
"""

import secrets
from dataclasses import dataclass
from typing import TypeVar

from pydantic import ValidationError

from serve_app.cluster.ray_compat import kv
from serve_app.cluster.state import problems, records
from serve_app.cluster.state.records import Record, StoredState

R = TypeVar("R", bound=Record)


def put(key: str, value: Record, *, overwrite: bool = True) -> bool:
    """Whether the key was new."""
    return kv.put(key, value.model_dump_json(), overwrite=overwrite)


def read() -> StoredState:
    return parse(kv.get_all())


def parse(found: dict[str, bytes]) -> StoredState:
    unreadable = []

    def under(prefix: str, kind: type[R]) -> dict[str, R]:
        parsed = {}
        for key, value in found.items():
            try:
                if key.startswith(prefix):
                    parsed[key.removeprefix(prefix)] = kind.model_validate_json(value)
            except ValidationError:
                unreadable.append(key)
        return parsed

    state = StoredState(
        reports=under(records.REPORT, records.ReplicaReport),
        started=under(records.STARTED, records.StartedConfig),
        caps=under(records.CAP, records.ReplicaCap),
        traffic=under(records.TRAFFIC, records.Traffic),
        keys=tuple(key for key in found if key not in unreadable),
    )
    problems.note("Records that a later release may have written are ignored", " ".join(unreadable))
    return state


def local_secret() -> str:
    """The API key of Drover's own commands. Whoever can read it could run any code on Ray."""
    kv.put(records.LOCAL_SECRET, secrets.token_hex(24), overwrite=False)
    return kv.get(records.LOCAL_SECRET) or ""


@dataclass(frozen=True)
class Pins:
    """The Hub commits that the first replica of one deployed config resolved."""

    model: str
    digest: str

    def get(self, key: str) -> str | None:
        return kv.get(self._key(key))

    def claim(self, key: str, commit: str) -> str:
        kv.put(self._key(key), commit, overwrite=False)
        return self.get(key) or commit

    def _key(self, key: str) -> str:
        return f"{records.PIN}{self.model}/{self.digest}/{key}"
