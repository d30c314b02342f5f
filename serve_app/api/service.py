"""What all requests share: keys, quotas, queues and the observer."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from serve_app.api.access.admission import Gate
from serve_app.api.access.keys import Key, Keyring
from serve_app.api.access.quotas import Quotas
from serve_app.api.backend import Backend
from serve_app.api.job import Job
from serve_app.api.record import CLIENT_LEFT, RequestRecord
from serve_app.config.ingress import IngressConfig
from serve_app.errors import DroverError, TooManyRequests

Observer = Callable[[RequestRecord], None]
logger = logging.getLogger(__name__)


class Service:
    def __init__(
        self, config: IngressConfig, backend: Backend, keys: Keyring, observe: Observer | None
    ) -> None:
        self.config = config
        self.backend = backend
        self.keys = keys
        self.buffered = 0
        """Bytes in the bodies of open requests."""
        self._observe = observe
        self._quotas = Quotas()
        self._gates: dict[str, Gate] = {}

    def open_requests(self) -> dict[str, int]:
        """Requests running or waiting in this ingress replica, by model."""
        return {name: gate.open for name, gate in self._gates.items()}

    @contextmanager
    def job(self, route: str, request_id: str = "", *, background: bool = False) -> Iterator[Job]:
        """A request to give to a route's `handle`. It is observed when the context ends."""
        record = RequestRecord(
            request_id or f"req_{secrets.token_hex(12)}", route, background=background
        )
        job = Job(self.config, self.backend, self.keys, self._gate, record)
        try:
            with job.held:
                yield job
        except DroverError as error:
            record.status, record.code = error.status, error.code
            raise
        except Exception:
            record.status, record.code = DroverError.status, DroverError.code
            raise
        except BaseException:
            record.status, record.code = CLIENT_LEFT, "client_left"
            raise
        finally:
            record.duration_s = job.elapsed()
            self._report(record)

    def charge(self, job: Job, key: Key) -> None:
        """Count the job against this key's limits."""
        job.key, job.record.key = key, key.name
        self._quotas.take(key, max(1, self.backend.peers()), time.monotonic())
        job.held.callback(self._quotas.give_back, key)

    def buffer(self, size: int) -> None:
        """Count bytes of a body as held, or as given back if `size` is negative."""
        limits = self.config.limits
        if size > 0 and self.buffered + size > max(limits.max_buffered, limits.max_body):
            raise TooManyRequests(
                "Too many large requests are open (limits.max_buffered). Try again shortly.",
                code="server_busy",
            )
        self.buffered += size

    def _gate(self, model: str) -> Gate:
        if model not in self._gates:
            self._gates[model] = Gate(self.backend, model)
        return self._gates[model]

    def _report(self, record: RequestRecord) -> None:
        try:
            if self._observe:
                self._observe(record)
        except Exception:
            logger.exception("Could not record request %s", record.request_id)
