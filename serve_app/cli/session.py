"""Serves a config for the duration of a command, starting Ray if no cluster is named."""

import contextlib
import os
import signal
import socket
from collections.abc import Iterator
from types import FrameType

from serve_app.api.access.keys import check_access
from serve_app.cli.bundle import require_bundled
from serve_app.cli.fetch import fetch
from serve_app.cli.output import say, warn
from serve_app.cli.sizing import crowded, runnable, summary
from serve_app.cluster.launcher.local_node import QUIET, LocalNode
from serve_app.cluster.scaling import memory
from serve_app.config.file import ServeFile
from serve_app.engine.build.binary import vector_warning
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.gpus import usable_gpus
from serve_app.errors import ConfigError, DroverError


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a command to stop."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


class _Signals:
    """The first signal unwinds the command. A second stops it waiting for running requests."""

    def __init__(self) -> None:
        self.count = 0

    def install(self) -> None:
        for number in stop_signals():
            signal.signal(number, self._received)

    def _received(self, number: int, frame: FrameType | None) -> None:
        self.count += 1
        if self.count == 1:
            raise KeyboardInterrupt


@contextlib.contextmanager
def serving(
    file: ServeFile, address: str | None, *, logs: bool = False, cpus: int | None = None
) -> Iterator[str]:
    """Yields the endpoint's URL, on a private cluster unless `address` names one to join.

    `cpus` is how many Ray should count on a private cluster.
    """
    if address is None:
        os.environ.update(QUIET)  # Before Ray is imported, which is when it reads them.
        os.environ.pop("RAY_ADDRESS", None)
    from serve_app.cli.review import review
    from serve_app.cluster.launcher import deploy
    from serve_app.cluster.launcher.launch import launched

    for warning in review(file):
        warn(warning)
    signals = _Signals()
    signals.install()
    with contextlib.ExitStack() as stack:
        if address is None:
            _refuse_early(file)
            gpus = _fetch_all(file)
            # Serve's HAProxy would ignore the certificate and speak plain HTTP.
            proxy = {"RAY_SERVE_ENABLE_HA_PROXY": "0"} if file.tls else {}
            # Ray does not find the GPUs that only Vulkan or Metal can use.
            counts = {"num_cpus": cpus, "num_gpus": gpus or None}
            node = stack.enter_context(LocalNode(proxy, include_log_monitor=logs, **counts)).wait()
            say(f"Ray is running at {node.address}, with logs in {node.logs}")
            address = node.address
        deploy.connect(address, logs=logs)
        stack.callback(deploy.disconnect)
        signals.install()  # Ray has replaced the handlers with its own.
        url = stack.enter_context(launched(file, say, stop_waiting=lambda: signals.count > 1))
        try:
            yield url
        finally:
            signals.count = max(signals.count, 1)
            with contextlib.suppress(OSError):  # The terminal may be gone.
                say("Stopping once running requests have finished. Press Ctrl-C to stop now.")


def _refuse_early(file: ServeFile) -> None:
    if not file.ingresses:
        raise ConfigError(f"{file.document.name}: add an ingress, or join a cluster with --address")
    for name, ingress in file.ingresses.items():
        try:
            check_access(ingress, file.host)
        except ConfigError as error:
            raise ConfigError(f"{file.at(name)}: {error}") from None
    try:
        family = socket.AF_INET6 if ":" in file.host else socket.AF_INET
        socket.create_server((file.host, file.port), family=family).close()
    except OSError as error:
        why = str(error.strerror).partition(" (")[0]
        raise DroverError(
            f"{file.document.at(('http_options', 'port'))}: http_options: cannot listen on "
            f"{file.host}:{file.port} ({why}); stop what uses that port, or choose another with "
            "--host and --port"
        ) from None


def _fetch_all(file: ServeFile) -> int:
    """Fetch and size every model, and return how many GPUs their engine finds.

    Replicas would do this too, but later and without progress bars.
    """
    require_bundled(file)
    faults: list[DroverError] = []
    plans = []
    for name, config in file.models.items():
        try:
            with contextlib.ExitStack() as stack:
                model = fetch(config, refresh=False)
                stack.callback(model.release)
                plans.append(plan := runnable(name, config, model))
        except DroverError as error:
            faults.append(type(error)(f"{file.at(name, 'args', 'source')}: source: {error}"))
        else:
            say(f"{name}: {summary(memory.settled(plan, [])[0])}")
            for note in plan.notes:
                warn(f"{name}: {note}")
    if faults:
        raise type(faults[0])("\n".join(map(str, faults)))
    overridden = any(app.get("deployments") for app in file.apps)  # It may change the counts.
    if not overridden and (problem := crowded(plans)):
        raise ConfigError(f"{file.document.name}: {problem}")
    on_cpu = any(not config.gpus for config in file.models.values())
    if on_cpu and (warning := vector_warning(find_engine())):
        warn(warning)
    return len(usable_gpus(report=say, warn=warn)) if any(plan.gpus for plan in plans) else 0
