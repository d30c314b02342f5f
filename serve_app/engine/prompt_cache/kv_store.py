"""A replica's access to its `kv_store`. A slow or missing mount never holds up a call for long."""

import asyncio
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

from serve_app.config.paths import absolute
from serve_app.config.temp_folder import is_full, no_room
from serve_app.engine.options.arguments import PROFILE_FLAGS
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import split_options
from serve_app.engine.prompt_cache.kv_files import CacheHit, KvFiles

logger = logging.getLogger("drover.engine")

T = TypeVar("T")

_LOOKUP_S = 1.0
_FLUSH_S = 60.0
_PRUNE_EVERY_S = 600.0
_SUSPEND_S = 600.0
_USELESS_IN_A_ROW = 3
_MIN_TOKENS_GAINED = 32
_THREAD_FLAGS = {"-t", "--threads", "-tb", "--threads-batch"}


class KvStoreClient:
    def __init__(self, plan: Plan, fingerprint: bytes) -> None:
        """Starts pruning the folder in the background, until `close`."""
        settings = plan.config.kv_store
        assert settings
        self.min_tokens = settings.min_tokens
        self.prompt_rate = 1000.0
        """Prompt tokens per second. An entry is read only if that beats recomputing it."""
        self._plan = plan
        folder = absolute(settings.dir)
        self._files = KvFiles(folder, settings.max_size, settings.max_age_s)
        self._prune_every_s = min(_PRUNE_EVERY_S, max(1.0, settings.max_age_s))
        self._fingerprint = fingerprint
        self._read_rate = 500e6
        self._writes: dict[asyncio.Future[None], set[str]] = {}
        self._threads = threading.BoundedSemaphore(2 * plan.config.slots + 8)
        self._pruner = asyncio.create_task(self._prune())
        self._useless = 0
        self._resume_at = 0.0
        self._warn_at = 0.0

    @property
    def suspended(self) -> bool:
        return time.monotonic() < self._resume_at

    async def close(self) -> None:
        self._pruner.cancel()
        if self._writes:
            await asyncio.wait(list(self._writes), timeout=_FLUSH_S)

    def key(self, owner: str, prefix: str) -> str:
        text = f"{len(owner)}:{owner}{prefix}".encode(errors="replace")
        return hashlib.blake2b(text, digest_size=20, key=self._fingerprint).hexdigest()

    async def fetch(self, keys: Sequence[str], cached: int, target: Path) -> CacheHit | None:
        """Copy out the entry for the first key that has one, if that beats recomputing.

        `cached` is how many of the prompt's tokens the slot already holds.
        """
        if writes := [write for write, new in self._writes.items() if not new.isdisjoint(keys)]:
            await asyncio.wait(writes, timeout=_LOOKUP_S)
        hit = await self._run_with_timeout(_LOOKUP_S, partial(self._files.find, keys))
        if not hit or hit.tokens - cached < _MIN_TOKENS_GAINED:
            return None
        if not self.has_room(target, hit.size):
            return None
        recompute_s = (hit.tokens - cached) / self.prompt_rate
        if hit.size / self._read_rate > recompute_s:
            # The estimate drifts up, so that one slow read does not rule out all later ones.
            self._read_rate *= 1.05
            return None
        try:
            target.touch()
        except OSError:
            return None
        began = time.monotonic()
        limit = max(recompute_s, _LOOKUP_S)
        intact = await self._run_with_timeout(limit, partial(self._files.read, hit, target))
        self._read_rate = (self._read_rate + hit.size / (time.monotonic() - began)) / 2
        return hit if intact else None

    def publish(self, source: Path, prefix_tokens: Mapping[str, int]) -> None:
        """Copy a slot file into the store, in the background. It may be unlinked at once."""
        try:
            file = source.open("rb")
        except OSError:
            return

        def copy() -> None:
            with file:
                self._files.write(file, prefix_tokens, self.min_tokens)

        if write := self._run_in_thread(copy):
            self._writes[write] = set(prefix_tokens)
            write.add_done_callback(self._writes.pop)
        else:
            file.close()

    def has_room(self, slot_file: Path, size: int = 0) -> bool:
        """Whether the temporary folder, which slot files pass through, is not full."""
        if full := is_full(slot_file.parent, size):
            self._warn(no_room("a slot file", slot_file.parents[1]))
        return not full

    def record_restore(self, hit: CacheHit, *, useful: bool) -> None:
        """Delete an entry that the engine did not reuse, and suspend after several in a row."""
        self._useless = 0 if useful else self._useless + 1
        if not useful:
            self._run_in_thread(partial(self._files.remove, hit.entry))
        if self._useless >= _USELESS_IN_A_ROW:
            self.suspend("the engine reuses nothing that is restored for this model")

    def suspend(self, reason: str) -> None:
        self._useless = 0
        self._resume_at = time.monotonic() + _SUSPEND_S
        self._warn(f"{reason}, so it is left alone for {_SUSPEND_S:g} s")

    async def _prune(self) -> None:
        # Conversations must expire on a quiet replica too.
        while True:
            if pruning := self._run_in_thread(self._files.prune):
                await asyncio.wait([pruning])
            await asyncio.sleep(self._prune_every_s)

    async def _run_with_timeout(self, limit_s: float, work: Callable[[], T]) -> T | None:
        if running := self._run_in_thread(work):
            await asyncio.wait([running], timeout=limit_s)
            if running.done():
                return running.result()
            self._warn(f"{self._files.folder} is too slow to be of use")
        return None

    def _run_in_thread(self, work: Callable[[], T]) -> asyncio.Future[T | None] | None:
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
                future.set_result(result)

        threading.Thread(target=run, daemon=True).start()
        return asyncio.wrap_future(future)

    def _warn(self, text: str) -> None:
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + 60
            logger.warning("kv_store of %s: %s; prompts are recomputed", self._plan.name, text)


def fingerprint(plan: Plan) -> bytes:
    """A digest of all that a slot file depends on, and of nothing that differs between nodes."""
    config = plan.config
    # `auto` follows the free memory, which must not cost the saved caches at every start.
    context = "auto" if config.context == "auto" else plan.context
    parts = (
        plan.content_id or _sampled_digest(plan.weights),
        [_sampled_digest(path) for path in (*plan.loras, plan.draft) if path],
        plan.binary.build,
        (context, config.slots, config.gpus > 0, config.chat_template),
        [option for option in split_options(config.engine_args) if option[0] not in _THREAD_FLAGS],
        sorted(PROFILE_FLAGS[config.profile].items()),
        sorted(item for item in os.environ.items() if item[0].startswith("LLAMA_ARG_")),
    )
    return hashlib.sha256(repr(parts).encode()).digest()


def _sampled_digest(path: Path) -> str:
    """A digest of pieces from all through a file, which any retraining changes."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        pieces = (os.pread(file.fileno(), 65536, size * n // 32) for n in range(32))
        return f"{size}:{hashlib.sha256(b''.join(pieces)).hexdigest()}"
