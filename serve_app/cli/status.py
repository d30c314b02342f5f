"""`drover status`"""

import contextlib
import time
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.live import Live
from rich.text import Text

from serve_app.api.status.document import Status
from serve_app.cli.output import results, warn
from serve_app.cli.running import Address, Reader, Url, reader
from serve_app.cli.status_table import Rates, table
from serve_app.errors import DroverError

_EVERY_S = 1


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh each second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the status document, one line per refresh.")
    ] = False,
    url: Url = None,
    address: Address = None,
) -> None:
    """Show each model's state, load and replicas. It wakes no model."""
    with reader(url, address) as read:
        first = read()
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                (_watch_json if as_json else _watch_table)(_following(first, read))
        elif as_json:
            print(first.model_dump_json(indent=2))
        else:
            results.print(table(first))


def _following(first: Status, read: Reader) -> Iterator[Status | DroverError]:
    """Yields a reading each second. An error is yielded too, so an outage does not end it."""
    yield first
    while True:
        time.sleep(_EVERY_S)
        try:
            yield read()
        except DroverError as error:
            yield error


def _watch_json(readings: Iterator[Status | DroverError]) -> None:
    for reading in readings:
        if isinstance(reading, DroverError):
            warn(reading.message)
        else:
            print(reading.model_dump_json(), flush=True)


def _watch_table(readings: Iterator[Status | DroverError]) -> None:
    rates = Rates()

    def frame(reading: Status | DroverError) -> Text:
        if isinstance(reading, DroverError):
            return Text(f"{reading.message}\nTrying again.", "red")
        return table(reading, rates.update(reading, time.monotonic()))

    if not results.is_interactive:
        for reading in readings:
            results.print(frame(reading), end="\n\n")
        return
    with Live(console=results, auto_refresh=False) as live:
        for reading in readings:
            live.update(frame(reading), refresh=True)
