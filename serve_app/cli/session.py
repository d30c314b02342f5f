"""Serves a config for the duration of a command, starting Ray if no cluster is named."""

import contextlib
import os
import signal
import socket
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from serve_app.api.access.keys import check_access
from serve_app.cli.bundle import require_bundled
from serve_app.cli.output import console, say, warn
from serve_app.cli.server_record import Announcement, announced
from serve_app.cli.sizing import crowded, summary
from serve_app.cluster.launcher.local_node import QUIET, LocalNode
from serve_app.cluster.planning.fetch import runnable
from serve_app.cluster.planning.new_model import cpus_with_room
from serve_app.cluster.ray_compat import imports
from serve_app.cluster.ray_compat.disk import why_full
from serve_app.cluster.scaling import memory
from serve_app.cluster.state.listening import suits_haproxy
from serve_app.config.file import ServeFile
from serve_app.config.remembered import remembered_path
from serve_app.database.location import locate_state
from serve_app.engine.build.binary import vector_warning
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.folder import Report
from serve_app.engine.install.gpus import usable_gpus
from serve_app.errors import ConfigError, DroverError

if TYPE_CHECKING:
    from serve_app.cluster.launcher.launch import Launch


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a command to stop."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


class Signals:
    """The first signal unwinds the command. A second stops it waiting for running requests."""

    def __init__(self, *, reloads: bool = False) -> None:
        """With `reloads`, a SIGHUP only sets `reload`, unless the terminal has closed."""
        self.count, self.reload = 0, False
        self._reloads, self._stopping = reloads, stop_signals()
        self._needs_terminal = signal.SIGHUP in self._stopping and _has_terminal()

    def install(self) -> None:
        for number in {*self._stopping, *([signal.SIGHUP] if self._reloads else [])}:
            signal.signal(number, self._received)

    def _received(self, number: int, frame: FrameType | None) -> None:
        hung_up = self._needs_terminal and not _has_terminal()
        if number == signal.SIGHUP and self._reloads and not hung_up:
            self.reload = True
            return
        self.count += 1
        if self.count == 1:
            raise KeyboardInterrupt


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def serving(
    file: ServeFile,
    address: str | None,
    *,
    logs: bool = False,
    remembered: bool = False,
    signals: Signals | None = None,
    announcement: Announcement | None = None,
) -> Iterator["Launch"]:
    """Serves on a private cluster, unless `address` names one to join.

    A `remembered` config is that of a server that was given none.
    """
    if address is None:
        os.environ.update(QUIET)  # Before Ray is imported, which is when it reads them.
        os.environ.pop("RAY_ADDRESS", None)
    with contextlib.ExitStack() as stack:
        note = announcement or stack.enter_context(announced())
        note.update(models=tuple(file.models), private=address is None)
        signals = signals or Signals()
        signals.install()
        # Models that were added earlier are here, and one that has gone must not stop the rest.
        warm = [n for n, m in file.models.items() if m.autoscaling.get("initial_replicas")]
        may_use_gpus = any(model.gpus for model in file.models.values())
        may_use_gpus |= remembered and not warm

        def start_ray(gpus: int) -> LocalNode:
            counts = {
                "num_cpus": cpus_with_room() if remembered else None,
                "num_gpus": gpus or None,
            }
            # Serve's HAProxy would ignore a certificate and speak plain HTTP.
            fast = suits_haproxy(file.host) and not file.tls
            proxy = {} if fast else {"RAY_SERVE_ENABLE_HA_PROXY": "0"}
            return stack.enter_context(LocalNode(proxy, include_log_monitor=logs, **counts))

        # Ray starts while this process imports Serve and sizes the models. But it does not find
        # the GPUs that only Vulkan or Metal can use, and counting those needs their engine.
        node = None if address or may_use_gpus else start_ray(0)
        with imports.lean():
            from serve_app.cli.review import review
            from serve_app.cluster.launcher import deploy
            from serve_app.cluster.launcher.launch import launched
            from serve_app.cluster.ray_compat import gcs, kv
            from serve_app.cluster.state import gcs_store, records

        def report(text: str) -> None:
            note.update(doing=text)
            say(text)

        for warning in review(file):
            warn(warning)
        if address is None:
            _refuse_early(file)
            fetch_all(file, warm if remembered else file.models, report)
            node = node or start_ray(len(usable_gpus(report=report, warn=warn)))
            note.update(doing="starting Ray")
            node.wait().when_lost(partial(_exit_after_loss, node.logs))
            say(f"Ray is running at {node.address}, with logs in {node.logs}")
            note.update(logs=node.logs)
            address = node.address
        deploy.connect(address, logs=logs)
        stack.callback(deploy.disconnect)
        signals.install()  # Ray has replaced the handlers with its own.
        note.update(address=gcs.address(), doing="starting Ray Serve")
        if remembered:
            kv.put(records.REMEMBERED, str(remembered_path()))
        only_ours = len(file.apps) == len(file.ingresses) + len(file.models)
        with node.only_drover() if node and only_ours else contextlib.nullcontext():
            launch = stack.enter_context(
                launched(file, report, lambda: signals.count > 1, shared=not node)
            )
        try:
            note.update(state="running", doing="", url=launch.url, key=gcs_store.local_secret())
            yield launch
        finally:
            signals.count = max(signals.count, 1)
            with contextlib.suppress(OSError):  # The terminal may be gone.
                note.update(state="stopping", doing="running requests are finishing")
                say("Stopping once running requests have finished. Press Ctrl-C to stop now.")


def _exit_after_loss(logs: str, cause: str) -> None:
    """The main thread may be in a call to Ray that now never returns, so this does not unwind."""
    try:
        full = why_full(Path(logs))
        text = f"error: the cluster has ended: {cause}{full and f', and {full}'}. Its logs: {logs}"
        console.print(text, style="red")
    finally:
        os._exit(1)


def check_ingresses(file: ServeFile, host: str) -> None:
    """Raises one ConfigError that lists every ingress that could not start."""
    refusals = []
    for name, ingress in file.ingresses.items():
        try:
            locate_state(ingress.state_dir)
            for fault in check_access(ingress, host).faults():
                warn(fault)
        except ConfigError as error:
            refusals.append(f"{file.at(name)}: {error}")
    if refusals:
        raise ConfigError("\n".join(refusals))


def _refuse_early(file: ServeFile) -> None:
    if not file.ingresses:
        raise ConfigError(f"{file.document.name}: add an ingress, or join a cluster with --address")
    check_ingresses(file, file.host)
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


def fetch_all(file: ServeFile, names: Collection[str], report: Report) -> None:
    """Fetch and size these models. Replicas would too, but later and with no progress bars."""
    require_bundled(file)
    faults: list[DroverError] = []
    plans = []
    for name in names:
        try:
            plans.append(plan := runnable(name, file.models[name], report))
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
    if any(not plan.config.gpus for plan in plans) and (warning := vector_warning(find_engine())):
        warn(warning)
