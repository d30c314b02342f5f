"""What `drover serve` does while it serves: it tells of changes, and reloads its config."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from serve_app.cli.apply import apply_checked
from serve_app.cli.logs import as_line, folder_reader
from serve_app.cli.output import console, say, warn
from serve_app.cli.server_record import Announcement
from serve_app.cli.session import Signals
from serve_app.cluster.state.log_files import REQUESTS, LogEntry
from serve_app.config.file import ServeFile
from serve_app.errors import DroverError

if TYPE_CHECKING:
    from serve_app.cluster.launcher.launch import Launch

_STEP_S, _POLL_S = 0.5, 4
_GONE_S = 45
_ANNOUNCE_S = 3600
"""Systems remove temporary files that have not changed for some days."""


def watch(
    launch: "Launch",
    announcement: Announcement,
    signals: Signals,
    reread: Callable[[], ServeFile] | None,
) -> None:
    """Ends only if the cluster does."""
    private, logs = announcement.record.private, announcement.record.logs
    states, read_log = _States(launch, private), folder_reader(Path(logs))
    polled_at, announced_at = 0.0, time.monotonic()
    while True:
        if signals.reload:
            signals.reload = False
            _reload(launch, reread, private)
        if polls := time.monotonic() - polled_at >= _POLL_S:
            states.tell()
            polled_at = time.monotonic()
        if logs and (polls or console.is_terminal):
            _tell_log(read_log("", 200))
        if time.monotonic() - announced_at >= _ANNOUNCE_S:
            announcement.update()
            announced_at = time.monotonic()
        time.sleep(_STEP_S)


def _reload(launch: "Launch", reread: Callable[[], ServeFile] | None, private: bool) -> None:
    from serve_app.cluster.launcher import deploy, edits

    if not reread:
        say("There is no config to reload.")
        return
    say("Reloading the config")
    try:
        file = reread()
        # On a cluster that others use, the file answers only for what it brought.
        replaces = {*launch.names, *edits.replaced_by(file)} if private else launch.names
        changes = apply_checked(file, replaces, here=private, own_environment=private)
    except (DroverError, *deploy.CLUSTER_GONE) as error:
        console.print(f"error: the config is not reloaded: {error}", style="red")
    else:
        launch.names[:] = {*launch.names, *changes.names} - set(changes.removed)
        say(f"Reloaded. {changes}")


def _tell_log(entries: list[LogEntry]) -> None:
    """A pipe that no one reads would fill, so only a terminal gets a line for each request."""
    for entry in entries:
        from_ingress = entry.level != "INFO" and not entry.model
        if from_ingress or (entry.source == REQUESTS and console.is_terminal):
            say(as_line(entry))


class _States:
    def __init__(self, launch: "Launch", private: bool) -> None:
        from serve_app.cluster.state import discovery

        self._launch, self._private = launch, private
        self._poller = discovery.Poller()
        self._printed: dict[str, str] = {}
        self._answered = True
        self._seen_at, self._had_ingress = time.monotonic(), True

    def tell(self) -> None:
        try:
            cluster = self._poller.read()
        except Exception as error:
            if time.monotonic() - self._seen_at > _GONE_S:
                raise DroverError(f"the Ray cluster no longer answers: {error}") from None
            if self._answered:
                warn(f"the Ray cluster does not answer: {error}")
            self._answered = False
            return
        self._answered = True
        if self._had_ingress and not cluster.ingresses:
            warn("the cluster's ingress has been removed; nothing can reach these models now")
        self._seen_at, self._had_ingress = time.monotonic(), bool(cluster.ingresses)
        for name, view in cluster.models.items():
            line = f"{name}: {view.model.state}, replicas: {view.model.replicas}"
            line += f" ({view.model.reason})" if view.model.reason else ""
            ours = self._private or name in self._launch.names
            if ours and self._printed.setdefault(name, line) != line:
                self._printed[name] = line
                say(line)
