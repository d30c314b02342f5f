"""Drover's namespace in the key-value store of Ray's GCS. Every call blocks.

The autoscaling policy takes this module to Serve's controller by value, so it imports nothing
from Drover.
"""

from ray.experimental.internal_kv import internal_kv_get_gcs_client as _client

_NAMESPACE = b"drover"
_TIMEOUT_S = 3
PRIVATE = "server/private"
"""Set on a cluster that Drover started, whose Serve controller it may therefore slow."""


def put(key: str, text: str, *, overwrite: bool = True) -> bool:
    """Whether the key was new."""
    added = _client().internal_kv_put(
        key.encode(), text.encode(), overwrite, _NAMESPACE, _TIMEOUT_S
    )
    return bool(added)


def get(key: str, timeout_s: float = _TIMEOUT_S) -> str | None:
    value: bytes | None = _client().internal_kv_get(key.encode(), _NAMESPACE, timeout_s)
    return None if value is None else value.decode()


def get_all() -> dict[str, bytes]:
    keys = _client().internal_kv_keys(b"", _NAMESPACE, _TIMEOUT_S)
    values = _client().internal_kv_multi_get(keys, _NAMESPACE, _TIMEOUT_S) if keys else {}
    return {key.decode(): value for key, value in values.items()}


def remove(key: str) -> None:
    _client().internal_kv_del(key.encode(), False, _NAMESPACE, _TIMEOUT_S)
