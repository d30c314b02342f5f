"""What all requests to one ingress replica share: keys, quotas, queues and the observer."""

import logging
from collections.abc import Callable

from serve_app.api.access.admission import ModelQueue
from serve_app.api.access.catalog import Catalog
from serve_app.api.access.keys import Key, Keyring
from serve_app.api.access.quotas import Quotas
from serve_app.api.backend import Backend
from serve_app.api.request.record import RequestRecord
from serve_app.config.ingress import IngressConfig
from serve_app.errors import TooManyRequests

Observer = Callable[[RequestRecord], None]
logger = logging.getLogger(__name__)


class Service:
    def __init__(
        self, config: IngressConfig, backend: Backend, keys: Keyring, observe: Observer | None
    ) -> None:
        self.config = config
        self.backend = backend
        self.keys = keys
        self.quotas = Quotas()
        self.buffered = 0
        """Bytes in the bodies of open requests."""
        self._observe = observe
        self._queues: dict[str, ModelQueue] = {}

    def catalog(self, key: Key) -> Catalog:
        return Catalog(self.backend.models(), key, self.config)

    def queue(self, model: str) -> ModelQueue:
        if model not in self._queues:
            self._queues[model] = ModelQueue(self.backend, model)
        return self._queues[model]

    def buffer(self, size: int) -> None:
        """Count bytes of a body as held, or as given back if `size` is negative."""
        limits = self.config.limits
        if size > 0 and self.buffered + size > max(limits.max_buffered, limits.max_body):
            raise TooManyRequests(
                "Too many large requests are open (limits.max_buffered). Try again shortly.",
                code="server_busy",
            )
        self.buffered += size

    def report(self, record: RequestRecord) -> None:
        try:
            if self._observe:
                self._observe(record)
        except Exception:
            logger.exception("Could not record request %s", record.request_id)
