"""`drover stop`"""

import contextlib
import time
from typing import Annotated

import psutil
import typer

from serve_app.cli.output import results, say
from serve_app.cli.running import Address, NotRunning, connected, launcher

_TELL_AFTER_S = 5


def stop(
    now: Annotated[bool, typer.Option("--now", help="Do not wait for running requests.")] = False,
    address: Address = None,
) -> None:
    """Stop the server, once its running requests have ended."""
    if record := launcher(address):
        # A launcher takes a second signal to mean that it should not wait.
        signals = 1 + now - (record.state == "stopping")
        processes = list(filter(None, [record.process()]))
    else:
        try:
            with connected(address):
                from serve_app.cluster.launcher.stopping import stop_applications

                signals, processes = 1, stop_applications(now=now)
        except NotRunning as error:
            say(f"Nothing to stop: {error}.")
            return
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            _end(process, signals)
    results.print("Drover has stopped.")


def _end(process: psutil.Process, signals: int) -> None:
    for _ in range(signals):
        process.terminate()
        time.sleep(0.3)
    tell_at = time.monotonic() + _TELL_AFTER_S
    # Its parent may be slow to reap it.
    while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
        if time.monotonic() > tell_at:
            tell_at = float("inf")
            say("Waiting for running requests. `drover stop --now` does not wait.")
        time.sleep(0.1)
