"""`drover usage`"""

import asyncio
import json
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from serve_app.api.status.usage import MOST_DAYS, USUAL_DAYS, first_day, usage_document
from serve_app.cli import endpoint_calls
from serve_app.cli.output import results, warn
from serve_app.cli.running import Address, NotRunning, Url, find_endpoint
from serve_app.cli.status_table import aligned
from serve_app.config.home import state_home
from serve_app.database.location import Location, locate_state
from serve_app.database.rows import Usage

_HEADS = ("DAY", "KEY", "MODEL", "REQUESTS", "PROMPT", "CACHED", "GENERATED")


def usage(
    days: Annotated[
        int, typer.Option(min=1, max=MOST_DAYS, help="How many, ending with today in UTC.")
    ] = USUAL_DAYS,
    as_json: Annotated[bool, typer.Option("--json", help="Print the usage document.")] = False,
    url: Url = None,
    address: Address = None,
) -> None:
    """Show requests and tokens by day, key and model."""
    try:
        document = endpoint_calls.get(find_endpoint(url, address), f"/usage?days={days}")
    except NotRunning:
        location = locate_state(str(state_home()))
        assert location
        if address or (isinstance(location.database, Path) and not location.database.exists()):
            raise
        document = asyncio.run(_stored(location, days))
    if not document["stored"]:
        warn("the server has no `state_dir`, so this is what one ingress replica has seen so far")
    if as_json:
        print(json.dumps(document, indent=2))
        return
    rows = [
        [row["day"], row["key"] or "-", row["model"], *(f"{row[n]:,}" for n in Usage._fields)]
        for row in document["usage"]
    ]
    results.print(aligned(_HEADS, rows) or "No usage.")


async def _stored(location: Location, days: int) -> dict[str, Any]:
    from serve_app.database.connection import Database
    from serve_app.database.usage import UsageStore

    with closing(Database(location.database)) as database:
        return usage_document(await UsageStore(database).read(first_day(days)), stored=True)
