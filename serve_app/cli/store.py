"""`drover store`"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from serve_app.cli.output import results
from serve_app.config.file import load
from serve_app.config.units import human
from serve_app.store.inventory import StoredItem, list_store, prune_store

app = typer.Typer(help="List and prune the models that Drover stores.", no_args_is_help=True)
Config = Annotated[Path | None, typer.Argument(help="Include this config's staging folders.")]


@app.command("list")
def list_items(config: Config = None) -> None:
    """Show converted, downloaded and staged models on this machine."""
    _show(list_store(_staging(config)), "stored")


@app.command()
def prune(
    config: Config = None,
    unused_days: Annotated[float, typer.Option(min=0, help="Keep what was used since.")] = 30,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
) -> None:
    """Remove leftovers, and models that have not been in use lately."""
    gone = prune_store(_staging(config), unused_for_s=unused_days * 86400, dry_run=dry_run)
    _show(gone, "would be removed" if dry_run else "removed")


def _staging(config: Path | None) -> list[str]:
    models = load(config).models.values() if config else ()
    return [model.staging.dir for model in models if model.staging]


def _show(items: Sequence[StoredItem], verb: str) -> None:
    if items:
        table = Table(box=None, pad_edge=False)
        for heading in ("kind", "source", "size", "last used"):
            table.add_column(heading, overflow="fold")
        for item in items:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_used))
            source = item.source or str(item.path)
            table.add_row(
                item.kind, source, human(item.size_bytes), "in use" if item.in_use else used
            )
        results.print(table, soft_wrap=False)
    results.print(f"{human(sum(item.size_bytes for item in items))} {verb}")
