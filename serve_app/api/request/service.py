"""What all requests to one ingress replica share: keys, quotas, queues, usage and storage."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from serve_app.api.access.admission import ModelQueue
from serve_app.api.access.catalog import Catalog
from serve_app.api.access.gate import Gate
from serve_app.api.access.keys import Key, Keyring
from serve_app.api.access.quotas import Quotas
from serve_app.api.access.usage import UsageMeter
from serve_app.api.backend import Backend, ModelEditor
from serve_app.api.request.record import RequestRecord
from serve_app.config.ingress import IngressConfig
from serve_app.database.location import locate_state
from serve_app.database.rows import Usage
from serve_app.errors import TooManyRequests

if TYPE_CHECKING:
    from serve_app.database.storage import Storage

Observer = Callable[[RequestRecord], None]
logger = logging.getLogger("drover.ingress")


class Service:
    def __init__(
        self,
        config: IngressConfig,
        backend: Backend,
        keys: Keyring,
        observe: Observer | None,
        editor: ModelEditor | None,
    ) -> None:
        self.config = config
        self.backend = backend
        self.keys = keys
        self.editor = editor
        self.quotas = Quotas()
        self.storage = _storage(config)
        self.usage = UsageMeter(self.storage.usage if self.storage else None)
        self.buffered = 0
        """Bytes in the bodies of open requests."""
        self._observe = observe
        self._queues: dict[str, ModelQueue] = {}
        self._gates: dict[str, Gate] = {}

    def catalog(self, key: Key) -> Catalog:
        return Catalog(self.backend.models(), key, self.config)

    def queue(self, model: str) -> ModelQueue:
        if model not in self._queues:
            self._queues[model] = ModelQueue(self.backend)
        return self._queues[model]

    def gate(self, model: str) -> Gate:
        if model not in self._gates:
            self._gates[model] = Gate(self.backend, model, self.has_several_keys)
        return self._gates[model]

    def has_several_keys(self) -> bool:
        return len(self.keys) > 1

    def buffer(self, size: int) -> None:
        """Count bytes of a body as held, or as given back if `size` is negative."""
        limits = self.config.limits
        if size > 0 and self.buffered + size > max(limits.max_buffered, limits.max_body):
            raise TooManyRequests(
                "Too many large requests are open (limits.max_buffered). Try again shortly.",
                code="server_busy",
            )
        self.buffered += size

    def take_quota(self, key: Key, now: float) -> None:
        """Raises TooManyRequests. Otherwise `quotas.give_back` must follow."""
        self.quotas.take(key, self.backend.peers(), now, self._tokens_today(key))

    def limit_headers(self, key: Key, record: RequestRecord) -> dict[str, str]:
        tokens = self._tokens_today(key) + record.prompt_tokens + record.generated_tokens
        return self.quotas.headers(key, self.backend.peers(), time.monotonic(), tokens)

    def limits_tokens(self) -> bool:
        return any(key.tokens_per_day for key in self.keys)

    def problems(self) -> tuple[str, ...]:
        """What an operator should mend."""
        trouble = self.storage.database.trouble if self.storage else ""
        return (*self.keys.faults(), *filter(None, [trouble]))

    def report(self, record: RequestRecord) -> None:
        used = Usage(1, record.prompt_tokens, record.cached_tokens, record.generated_tokens)
        if used.tokens:
            self.usage.add(record.key, record.model, used)
        try:
            if self._observe:
                self._observe(record)
        except Exception:
            logger.exception("Could not record request %s", record.request_id)

    def _tokens_today(self, key: Key) -> int:
        return self.usage.tokens_today(key.name, self.backend.peers()) if key.tokens_per_day else 0


def _storage(config: IngressConfig) -> "Storage | None":
    if not (location := locate_state(config.state_dir)):
        return None
    # An ingress that stores nothing is spared the time and memory of SQLAlchemy.
    from serve_app.database.storage import Storage

    return Storage(location)
