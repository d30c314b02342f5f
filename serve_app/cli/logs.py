"""`drover logs`"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli.models import model_names
from serve_app.cli.output import printable, say, warn
from serve_app.cli.running import Address, NotRunning, connected, launcher, over_http
from serve_app.cluster.state.log_files import REQUESTS, LogEntry, Offsets, read_new
from serve_app.errors import DroverError

_FOLLOW_S = 0.5
_MOST_AT_ONCE = 100_000
_REQUEST_FIELDS = (
    *("key", "status", "code", "prompt_tokens", "cached_tokens", "generated_tokens", "queued_s"),
    *("first_token_s", "duration_s", "route", "request_id"),
)
Read = Callable[[str, int], list[LogEntry]]


def logs(
    name: Annotated[
        str, typer.Argument(help="Only this model's lines.", autocompletion=model_names)
    ] = "",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many to print.")] = 1000,
    address: Address = None,
) -> None:
    """Print the log of Drover and its engines. Each request has a line."""
    with contextlib.suppress(KeyboardInterrupt), _reader(address, follow) as read:
        name = _own_name(name, address)
        if not (entries := read(name, lines)) and name:
            say(f"There are no lines of a model called {name}.")
        while True:
            for entry in entries:
                print(as_line(entry), flush=True)
            if not follow:
                return
            time.sleep(_FOLLOW_S)
            entries = read(name, _MOST_AT_ONCE)


def as_line(entry: LogEntry) -> str:
    text = entry.text.removeprefix(f"{entry.model}: ")
    if entry.source == REQUESTS:
        record = json.loads(text)
        shown = [*_REQUEST_FIELDS, *(n for n in ("failovers", "background") if record.get(n))]
        text = " ".join(
            f"{n}={_value(record[n])}" for n in shown if record.get(n) not in (None, "")
        )
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
    level = "" if entry.level == "INFO" else f"{entry.level.lower()}: "
    whole = f"{when} {entry.model or '-'} {entry.source}: {level}{text}"
    return "\n  ".join(map(printable, whole.split("\n")))


def _value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    plain = isinstance(value, str) and value.isprintable() and " " not in value
    return str(value) if plain else json.dumps(value, ensure_ascii=False)


def _own_name(name: str, address: str | None) -> str:
    """A model may be asked for by an alias."""
    record = launcher(address, strict=False)
    if name and record and record.state == "running":
        with contextlib.suppress(DroverError):  # The log matters most when the ingress is broken.
            for model in over_http(record.endpoint).models:
                if name in model.aliases:
                    return model.name
    return name


@contextlib.contextmanager
def _reader(address: str | None, follow: bool) -> Iterator[Read]:
    while (record := launcher(address)) and record.private and not record.logs:
        if not follow:
            raise NotRunning(f"Ray has not started yet; the server is {record.doing or 'starting'}")
        time.sleep(_FOLLOW_S)
    if record and record.private:
        yield folder_reader(Path(record.logs))
        return
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(connected(address))
        except NotRunning as error:
            from serve_app.cluster.ray_compat.folders import last_logs

            if address or follow or not folder_reader(last_logs())("", 1):
                raise
            warn(f"{error}; this is the log of the last one")
            yield folder_reader(last_logs())
        else:
            from serve_app.cluster.launcher.node_logs import NodeLogs

            yield NodeLogs(warn).read


def folder_reader(folder: Path) -> Read:
    """Each call of the result gives what is new since the last."""
    offsets: Offsets = {}

    def read(model: str, most: int) -> list[LogEntry]:
        nonlocal offsets
        entries, offsets = read_new(folder, offsets, model, most)
        return entries

    return read
