"""Who may call: API keys from the environment and from a file that reloads."""

import hmac
import ipaddress
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from serve_app.api.access.keyfile import KeyEntry, hash_of, read_keys
from serve_app.config.ingress import IngressConfig
from serve_app.config.paths import absolute
from serve_app.config.variables import listed
from serve_app.errors import ConfigError, Unauthorized

RELOAD_S = 1.0
PATIENCE_S = 0.1
STALLED_S = 30.0
logger = logging.getLogger("drover.keys")


@dataclass(frozen=True, slots=True)
class Key:
    name: str = ""
    tenant: str = ""
    """A digest of the secret, the same in every process. It owns what the key stores."""
    models: frozenset[str] | None = None
    requests_per_minute: float | None = None
    max_concurrent: int | None = None
    tokens_per_day: int | None = None
    expires: datetime | None = None
    admin: bool = False
    weight: float = 1.0

    @property
    def sees_all(self) -> bool:
        """Whether it may know of other keys."""
        return self.admin or self is ANYONE


ANYONE = Key()
"""The caller of a server that has no keys."""
LOCAL = Key("(local)", "local", admin=True)
"""Drover's own commands, run by someone who can control the Ray cluster anyway."""


class Keyring:
    """Raises ConfigError if a source of keys is set but holds none or can't be read."""

    def __init__(self, config: IngressConfig, local_secret: str = "") -> None:
        self._salt = os.urandom(32)
        self._path = absolute(config.api_keys_file) if config.api_keys_file else None
        self._local = {self._salted(hash_of(local_secret.encode())): LOCAL} if local_secret else {}
        self._plain = self._index(_environment_keys())
        self._named: dict[bytes, Key] = {}
        self._faults: tuple[str, ...] = ()
        self._stamp = self._file_stamp()
        if self._path:
            found = read_keys(self._path)
            self._named, self._faults = self._index(found.entries), found.faults
        self._checked = time.monotonic()
        self._reader: threading.Thread | None = None
        self.required = bool(self._plain or self._path)

    def __len__(self) -> int:
        return len(self._plain) + len(self._named)

    def __iter__(self) -> Iterator[Key]:
        return iter([*self._named.values(), *self._plain.values()])

    def faults(self) -> tuple[str, ...]:
        """What is wrong with the key file now."""
        self._reload()
        return self._faults

    def file_is_unusable(self) -> bool:
        return bool(self.faults()) and not self._named

    def identify(self, secrets: Iterable[bytes]) -> Key:
        """The key for the first of the presented secrets that is known."""
        if not self.required:
            return ANYONE
        self._reload()
        problem = "No API key was sent. Send one as `Authorization: Bearer KEY` or `x-api-key`."
        for secret in secrets:
            digest = self._salted(hash_of(secret))
            if key := self._named.get(digest) or self._plain.get(digest) or self._local.get(digest):
                return _unexpired(key)
            problem = "This API key is not valid."
        if self._faults and not self._named:
            problem += " The server's key file is unusable; its log says why."
        raise Unauthorized(problem)

    def owner(self, tenant: str) -> Key:
        """The key, as it is now, that left work to be done later."""
        if not (self.required and tenant):
            return Key(tenant=tenant)
        self._reload()
        if key := next((key for key in (*self, LOCAL) if key.tenant == tenant), None):
            return _unexpired(key)
        raise Unauthorized("The API key that asked for this is no longer valid.")

    def _salted(self, digest: str) -> bytes:
        # Only salted digests are ever compared, so timing says nothing about a secret.
        return hmac.digest(self._salt, digest.encode(), "sha256")

    def _index(self, entries: Iterable[KeyEntry]) -> dict[bytes, Key]:
        return {
            self._salted(entry.digest): Key(
                entry.name,
                entry.digest[:32],
                None if entry.models is None else frozenset(entry.models),
                entry.requests_per_minute,
                entry.max_concurrent,
                entry.tokens_per_day,
                entry.expires,
                entry.admin,
                entry.weight,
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
            self._refuse_all(f"reading {self._path} has stalled")

    def _read(self, path: Path) -> None:
        stamp = self._file_stamp()
        if stamp == self._stamp and (self._named or not self._faults):
            return
        try:
            found = read_keys(path)
        except ConfigError as error:
            self._refuse_all(error.message)
        else:
            self._named, self._faults = self._index(found.entries), found.faults
            for fault in found.faults:
                logger.error(fault)
        self._stamp = stamp

    def _refuse_all(self, cause: str) -> None:
        fault = f"Refusing every key from the key file until it is fixed: {cause}"
        if self._faults != (fault,):
            logger.error(fault)
        self._named, self._faults = {}, (fault,)


def _unexpired(key: Key) -> Key:
    if key.expires and key.expires <= datetime.now(UTC):
        raise Unauthorized(f"This API key expired at {key.expires:%Y-%m-%d %H:%M %Z}.")
    return key


def check_access(config: IngressConfig, host: str, local_secret: str = "") -> Keyring:
    """The keys, or a ConfigError if serving on `host` with them would not be safe."""
    keys = Keyring(config, local_secret)
    if not (keys.required or config.allow_unauthenticated or is_loopback(host)):
        raise ConfigError(
            f"refusing to serve on {host or 'all interfaces'} with no API key; set DROVER_API_KEYS "
            "or the ingress's `api_keys_file`, set `http_options.host` to 127.0.0.1, or set the "
            "ingress's `allow_unauthenticated: true`"
        )
    return keys


def is_loopback(host: str) -> bool:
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
