"""The `kv_store` as a replica uses it: never in the way, even when its mount is slow or gone."""

import asyncio
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from serve_app.config.paths import absolute
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.profiles import PROFILES
from serve_app.engine.options.user_args import split_options
from serve_app.engine.prompt_cache.kv_files import KvFiles, Match

logger = logging.getLogger("drover.engine")

T = TypeVar("T")

_LOOKUP_S = 1.0
_FLUSH_S = 60.0
_PRUNE_EVERY_S = 600.0
_REST_S = 600.0
_USELESS_IN_A_ROW = 3
_LEAST_GAIN = 32
_THREAD_FLAGS = {"-t", "--threads", "-tb", "--threads-batch"}


class KvStore:
    def __init__(self, plan: Plan) -> None:
        settings = plan.config.kv_store
        assert settings
        self.min_tokens = settings.min_tokens
        self.prompt_rate = 1000.0
        """Prompt tokens per second, which is what a restore competes with."""
        self._plan = plan
        folder = absolute(settings.dir)
        self._files = KvFiles(folder, settings.max_size, settings.max_age_s)
        self._prune_every_s = min(_PRUNE_EVERY_S, max(1.0, settings.max_age_s))
        self._identity = b""
        self._read_rate = 500e6
        self._writes: dict[asyncio.Future[None], Mapping[str, int]] = {}
        self._threads = threading.BoundedSemaphore(2 * plan.config.slots + 8)
        self._pruner: asyncio.Task[None] | None = None
        self._useless = 0
        self._resume_at = 0.0
        self._warn_at = 0.0

    @property
    def active(self) -> bool:
        return time.monotonic() >= self._resume_at

    async def open(self, prompt_rate: float | None) -> None:
        self.prompt_rate = prompt_rate or self.prompt_rate
        self._identity = self._identity or await asyncio.to_thread(identity, self._plan)
        self._pruner = self._pruner or asyncio.create_task(self._prune())

    async def close(self) -> None:
        if self._pruner:
            self._pruner.cancel()
            self._pruner = None
        if self._writes:
            await asyncio.wait(list(self._writes), timeout=_FLUSH_S)

    def key(self, owner: str, prefix: str) -> str:
        text = f"{len(owner)}:{owner}{prefix}".encode(errors="replace")
        return hashlib.blake2b(text, digest_size=20, key=self._identity).hexdigest()

    async def fetch(self, keys: Sequence[str], have: int, target: Path) -> Match | None:
        """Copy out the entry for the first key that has one, if that beats recomputing.

        `have` is how many of the prompt's tokens the slot already holds.
        """
        if writes := [w for w, marks in self._writes.items() if not marks.keys().isdisjoint(keys)]:
            await asyncio.wait(writes, timeout=_LOOKUP_S)
        match = await self._within(_LOOKUP_S, partial(self._files.find, keys))
        if not match or match.tokens - have < _LEAST_GAIN:
            return None
        recompute_s = (match.tokens - have) / self.prompt_rate
        if match.size / self._read_rate > recompute_s:
            # The estimate drifts up, so that one slow read does not rule out all later ones.
            self._read_rate *= 1.05
            return None
        try:
            target.touch()
        except OSError:
            return None
        began = time.monotonic()
        limit = max(recompute_s, _LOOKUP_S)
        whole = await self._within(limit, partial(self._files.read, match, target))
        self._read_rate = (self._read_rate + match.size / (time.monotonic() - began)) / 2
        return match if whole else None

    def publish(self, source: Path, marks: Mapping[str, int]) -> None:
        """Copy a slot file into the store, in the background. It may be unlinked at once."""
        try:
            file = source.open("rb")
        except OSError:
            return

        def copy() -> None:
            with file:
                self._files.write(file, marks, self.min_tokens)

        if write := self._spawn(copy):
            self._writes[write] = marks
            write.add_done_callback(self._writes.pop)
        else:
            file.close()

    def judge(self, match: Match, *, useful: bool) -> None:
        """Take note of what a restored entry was worth, by the engine's own count."""
        self._useless = 0 if useful else self._useless + 1
        if not useful:
            self._spawn(partial(self._files.remove, match.entry))
        if self._useless >= _USELESS_IN_A_ROW:
            self.rest("the engine reuses nothing that is restored for this model")

    def rest(self, reason: str) -> None:
        self._useless = 0
        self._resume_at = time.monotonic() + _REST_S
        self._warn(f"{reason}, so it is left alone for {_REST_S:g} s")

    async def _prune(self) -> None:
        # Conversations must expire on a quiet replica too.
        while True:
            if pruning := self._spawn(self._files.prune):
                await asyncio.wait([pruning])
            await asyncio.sleep(self._prune_every_s)

    async def _within(self, limit_s: float, work: Callable[[], T]) -> T | None:
        if running := self._spawn(work):
            await asyncio.wait([running], timeout=limit_s)
            if running.done():
                return running.result()
            self._warn(f"{self._files.folder} is too slow to be of use")
        return None

    def _spawn(self, work: Callable[[], T]) -> asyncio.Future[T | None] | None:
        """Run on a daemon thread, since one stuck on a dead mount must not hold up an exit."""
        if not self._threads.acquire(blocking=False):
            self._warn(f"{self._files.folder} does not keep up")
            return None
        future: Future[T | None] = Future()

        def run() -> None:
            result = None
            try:
                result = work()
            except OSError as error:
                self._warn(f"cannot use {self._files.folder}: {error.strerror}")
            finally:
                self._threads.release()
                with suppress(RuntimeError):  # the loop has closed
                    future.set_result(result)

        threading.Thread(target=run, daemon=True).start()
        return asyncio.wrap_future(future)

    def _warn(self, text: str) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + 60
            logger.warning("kv_store of %s: %s; prompts are recomputed", self._plan.name, text)


def identity(plan: Plan) -> bytes:
    """A digest of all that a slot file depends on, and of nothing that differs between nodes."""
    config = plan.config
    parts = (
        plan.content_id or _sample(plan.weights),
        [_sample(path) for path in (*plan.loras, plan.draft) if path],
        plan.binary.build,
        (plan.context, config.slots, config.gpus > 0, config.chat_template),
        [option for option in split_options(config.engine_args) if option[0] not in _THREAD_FLAGS],
        sorted(PROFILES[config.profile].flags.items()),
        sorted(item for item in os.environ.items() if item[0].startswith("LLAMA_ARG_")),
    )
    return hashlib.sha256(repr(parts).encode()).digest()


def _sample(path: Path) -> str:
    """A digest of pieces from all through a file, which any retraining changes."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        pieces = (os.pread(file.fileno(), 65536, size * n // 32) for n in range(32))
        return f"{size}:{hashlib.sha256(b''.join(pieces)).hexdigest()}"
