"""A notice board in Ray's key-value store. It needs no process, and outlives the controller.

Every call blocks, so asynchronous code makes it in a thread.
"""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray.experimental.internal_kv import internal_kv_get_gcs_client

from serve_app.cluster.state.records import (
    Record,
    ReplicaCap,
    ReplicaReport,
    StartedConfig,
    Traffic,
)

NAMESPACE = b"drover"
_TIMEOUT_S = 3
R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class StoredState:
    reports: dict[str, ReplicaReport] = field(default_factory=dict)
    """By replica id."""
    started: dict[str, StartedConfig] = field(default_factory=dict)
    """By model."""
    caps: dict[str, ReplicaCap] = field(default_factory=dict)
    """By the model that must give way."""
    traffic: dict[str, Traffic] = field(default_factory=dict)
    """By ingress replica id."""
    keys: tuple[str, ...] = ()


def _store() -> Any:
    return internal_kv_get_gcs_client()


def put(key: str, value: Record | str, *, overwrite: bool = True) -> bool:
    """Whether the key was new."""
    text = value if isinstance(value, str) else value.model_dump_json()
    added = _store().internal_kv_put(key.encode(), text.encode(), overwrite, NAMESPACE, _TIMEOUT_S)
    return bool(added)


def get(key: str) -> str | None:
    value: bytes | None = _store().internal_kv_get(key.encode(), NAMESPACE, _TIMEOUT_S)
    return None if value is None else value.decode()


def remove(key: str) -> None:
    _store().internal_kv_del(key.encode(), False, NAMESPACE, _TIMEOUT_S)


def read() -> StoredState:
    keys = _store().internal_kv_keys(b"", NAMESPACE, _TIMEOUT_S)
    values = _store().internal_kv_multi_get(keys, NAMESPACE, _TIMEOUT_S) if keys else {}
    found = {key.decode(): value for key, value in values.items()}

    def under(prefix: str, kind: type[R]) -> dict[str, R]:
        return {
            key.removeprefix(prefix): kind.model_validate_json(value)
            for key, value in found.items()
            if key.startswith(prefix)
        }

    return StoredState(
        reports=under("card/", ReplicaReport),
        started=under("proven/", StartedConfig),
        caps=under("cap/", ReplicaCap),
        traffic=under("traffic/", Traffic),
        keys=tuple(found),
    )


@dataclass(frozen=True)
class Pins:
    """The Hub commits that the first replica of one deployed config resolved."""

    model: str
    digest: str

    def get(self, key: str) -> str | None:
        return get(self._key(key))

    def claim(self, key: str, commit: str) -> str:
        put(self._key(key), commit, overwrite=False)
        return self.get(key) or commit

    def _key(self, key: str) -> str:
        return f"pin/{self.model}/{self.digest}/{key}"
