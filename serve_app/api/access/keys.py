"""Who may call: API keys from the environment and from a file that reloads."""

import hashlib
import hmac
import ipaddress
import logging
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from serve_app.api.access.keyfile import KeyEntry, read_keys
from serve_app.config.ingress import IngressConfig
from serve_app.config.paths import absolute
from serve_app.config.variables import listed
from serve_app.errors import ConfigError, Unauthorized

RELOAD_S = 1.0
PATIENCE_S = 0.1
STALLED_S = 30.0
logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Key:
    name: str = ""
    tenant: str = ""
    """A digest of the secret, the same in every process."""
    models: frozenset[str] | None = None
    requests_per_minute: float | None = None
    max_concurrent: int | None = None


ANYONE = Key()


class Keyring:
    """Raises ConfigError if a source of keys is set but holds none or can't be read."""

    def __init__(self, config: IngressConfig) -> None:
        self._salt = os.urandom(32)
        self._path = absolute(config.api_keys_file) if config.api_keys_file else None
        self._plain = self._index(_environment_keys())
        self._stamp = self._file_stamp()
        self._named = self._index(read_keys(self._path) if self._path else ())
        self._checked = time.monotonic()
        self._reader: threading.Thread | None = None
        self.required = bool(self._plain or self._path)

    def __len__(self) -> int:
        return len(self._plain) + len(self._named)

    def identify(self, secrets: Iterable[bytes]) -> Key:
        """The key for the first of the presented secrets that is known."""
        if not self.required:
            return ANYONE
        self._reload()
        problem = "No API key was sent. Send one as `Authorization: Bearer KEY` or `x-api-key`."
        for secret in secrets:
            digest = self._digest(secret)
            if key := self._named.get(digest) or self._plain.get(digest):
                return key
            problem = "This API key is not valid."
        if self._path and not self._named:
            problem += " The server's key file is unusable; its log says why."
        raise Unauthorized(problem)

    def _digest(self, secret: bytes) -> bytes:
        # Only salted digests are ever compared, so timing says nothing about a secret.
        return hmac.digest(self._salt, secret, "sha256")

    def _index(self, entries: Iterable[KeyEntry]) -> dict[bytes, Key]:
        return {
            self._digest(entry.key.encode()): Key(
                entry.name,
                hashlib.sha256(b"drover tenant\0" + entry.key.encode()).hexdigest()[:32],
                None if entry.models is None else frozenset(entry.models),
                entry.requests_per_minute,
                entry.max_concurrent,
            )
            for entry in entries
        }

    def _file_stamp(self) -> tuple[int, ...]:
        try:
            stat = self._path.stat() if self._path else None
        except OSError:
            stat = None
        return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) if stat else ()

    def _reload(self) -> None:
        """The file may be on a mount that stalls, which must not stop the caller's event loop."""
        waited_s = time.monotonic() - self._checked
        if not self._path or waited_s < RELOAD_S:
            return
        if not (self._reader and self._reader.is_alive()):
            self._checked = time.monotonic()
            self._reader = threading.Thread(target=self._read, args=(self._path,), daemon=True)
            self._reader.start()
            self._reader.join(PATIENCE_S)
        elif waited_s > STALLED_S and self._named:
            self._named = {}
            logger.error("Refusing every key from the key file: reading %s has stalled", self._path)

    def _read(self, path: Path) -> None:
        stamp = self._file_stamp()
        if stamp == self._stamp and self._named:
            return
        try:
            self._named = self._index(read_keys(path))
        except ConfigError as error:
            self._named = {}
            if stamp != self._stamp:
                logger.error("Refusing every key from the key file until it is fixed: %s", error)
        self._stamp = stamp


def check_access(config: IngressConfig, host: str) -> Keyring:
    """The keys, or a ConfigError if serving on `host` with them would not be safe."""
    keys = Keyring(config)
    if not (keys.required or config.allow_unauthenticated or _is_loopback(host)):
        raise ConfigError(
            f"refusing to serve on {host or 'all interfaces'} with no API key; set DROVER_API_KEYS "
            "or the ingress's `api_keys_file`, set `http_options.host` to 127.0.0.1, or set the "
            "ingress's `allow_unauthenticated: true`"
        )
    return keys


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _environment_keys() -> list[KeyEntry]:
    secrets = listed("DROVER_API_KEYS")
    if not secrets and "DROVER_API_KEYS" in os.environ:
        raise ConfigError("DROVER_API_KEYS is set but holds no key; give it one, or unset it")
    try:
        return [KeyEntry.parse({"name": f"env-{n}", "key": s}) for n, s in enumerate(secrets, 1)]
    except ConfigError as error:
        raise ConfigError(f"DROVER_API_KEYS: {error.message}") from None
