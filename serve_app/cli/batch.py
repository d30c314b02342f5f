"""`drover batch`"""

import asyncio
import resource
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import BarColumn, Progress, TextColumn

from serve_app.cli.output import console, results, say
from serve_app.cli.session import serving, stop_signals
from serve_app.config.file import load
from serve_app.errors import ConfigError, DroverError
from serve_app.jobs.endpoint import EndpointConfig, find_key, locate, ray_address

if TYPE_CHECKING:
    from serve_app.batch.sender import SendLimits
    from serve_app.jobs.batch import Batch
    from serve_app.jobs.progress import BatchProgress

_RESUME = "Run the same command again to resume."
_LOG_EVERY_S = 10


def batch(
    source: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines or a JSON array.")],
    out: Annotated[Path, typer.Option(help="Where results go. An earlier run's is resumed.")],
    model: Annotated[str | None, typer.Option(help="For lines that name no model.")] = None,
    url: Annotated[str | None, typer.Option(help="The endpoint. Default: DROVER_URL.")] = None,
    address: Annotated[
        str | None, typer.Option(help="The Ray cluster, or `auto`. Default: RAY_ADDRESS.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="Bring up this config's models for the run.")
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Drop the error lines and do them again.")
    ] = False,
    concurrency: Annotated[
        int, typer.Option(min=1, help="The most requests open at once, however many slots.")
    ] = 4096,
    patience: Annotated[
        float, typer.Option(min=0.01, help="Seconds to wait for an endpoint that goes down.")
    ] = 600,
    timeout: Annotated[float, typer.Option(min=0.01, help="Seconds for one attempt.")] = 3600,
) -> None:
    """Run a file of requests as background work. Run it again to resume."""
    from serve_app.batch.sender import SendLimits
    from serve_app.jobs.batch import open_batch

    if url and (config or address):
        raise ConfigError(
            "--url names a running endpoint, so it goes without --config or --address"
        )
    file, key = load(config) if config else None, find_key()
    if file:
        address = ray_address(address)
    _allow_more_sockets()
    try:
        with (
            _on_signals(signal.default_int_handler),
            open_batch(source, out, model, retry_failed=retry_failed) as runner,
        ):
            progress, limits = runner.progress, SendLimits(concurrency, patience, timeout)
            # Even with nothing to do, a killed run's models may be left on a shared cluster.
            if progress.done < progress.total or (file and address):
                with ExitStack() as stack:
                    launch = stack.enter_context(serving(file, address)) if file else None
                    found = launch.url if launch else locate(url, address)
                    _run(runner, EndpointConfig(found, key), limits, out)
            else:
                _summarise(progress, out)
    except KeyboardInterrupt:
        raise DroverError(f"interrupted. {_RESUME}") from None
    if progress.failed:
        raise DroverError(
            f"{progress.failed:,} of {progress.total:,} failed; see `error` in {out}. "
            "Add --retry-failed to do those again."
        )


def _run(runner: "Batch", endpoint: EndpointConfig, limits: "SendLimits", out: Path) -> None:
    progress = runner.progress
    earlier = f" ({progress.done:,} are already done)" if progress.done else ""
    _log(f"Sending {progress.total - progress.done:,} requests to {endpoint.url}{earlier}")
    try:
        asyncio.run(_watched(runner.run(endpoint, limits, _ThrottledLog().say), progress))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except DroverError as error:
        raise DroverError(f"{error}\n{_RESUME}") from None
    finally:
        _summarise(progress, out)


async def _watched(run: Coroutine[Any, Any, None], progress: "BatchProgress") -> None:
    loop, task = asyncio.get_running_loop(), asyncio.create_task(run)
    # A signal cancels between two results, and never interrupts the writing of one.
    with _on_signals(lambda *_: loop.call_soon_threadsafe(task.cancel)), _display(progress) as show:
        while not task.done():
            await asyncio.wait([task], timeout=0.25)
            show()
    task.result()


@contextmanager
def _display(progress: "BatchProgress") -> Iterator[Callable[[], None]]:
    """A bar on a terminal. Elsewhere, such as in a job's log, a plain line now and then."""
    if not console.is_interactive:
        due = time.monotonic() + _LOG_EVERY_S / 5

        def log() -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LOG_EVERY_S
                _log(progress.status_line())

        yield log
        return
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        row = bar.add_task("", total=progress.total)
        yield lambda: bar.update(
            row, completed=progress.done, description=progress.status_line(), refresh=True
        )


class _ThrottledLog:
    """Logs why the batch is waiting: at most once a second, or once a minute for a repeat."""

    def __init__(self) -> None:
        self._last, self._at = "", -60.0

    def say(self, text: str) -> None:
        if time.monotonic() - self._at >= (60 if text == self._last else 1):
            self._last, self._at = text, time.monotonic()
            _log(text)


def _log(text: str) -> None:
    with suppress(OSError):  # An overnight run outlives its terminal.
        say(text)


def _summarise(progress: "BatchProgress", out: Path) -> None:
    counts, *rest = progress.summary()
    with suppress(OSError):
        results.print("\n".join([f"{out}: {counts}", *rest]))


@contextmanager
def _on_signals(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in stop_signals()}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


def _allow_more_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
