"""`drover search`"""

import asyncio
import json
import os
from dataclasses import asdict
from typing import Annotated, get_args

import typer

from serve_app.config.variables import Variables
from serve_app.errors import ConfigError


def search(
    query: Annotated[list[str], typer.Argument(help="What to search for.")],
    count: Annotated[int, typer.Option(min=1, max=10, help="The most results.")] = 5,
    summary: Annotated[bool, typer.Option(help="Ask for a summary of each page.")] = True,
    freshness: Annotated[
        str, typer.Option(help="oneDay, oneWeek, oneMonth, oneYear or noLimit.")
    ] = "noLimit",
) -> None:
    """Search the web, and print the results as JSON. Needs LANGSEARCH_API_KEY."""
    from serve_app.compat.search.client import Freshness, Search

    ages = {age.lower(): age for age in get_args(Freshness)}
    if not (age := ages.get(freshness.lower())):
        raise ConfigError(f"--freshness must be one of {', '.join(ages.values())}")
    if not (text := " ".join(query).strip()):
        raise ConfigError("the query is empty; say what to search for")
    service = Search(Variables(os.environ))
    pages = asyncio.run(service.find(text, count, summary=summary, freshness=age))
    # Escaped to ASCII, so that no page can send a terminal its control codes.
    print(json.dumps({"query": text, "results": [asdict(page) for page in pages]}, indent=2))
