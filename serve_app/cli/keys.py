"""`drover keys`"""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from serve_app.api.access.keyfile import KeyEntry, read_keys
from serve_app.api.access.keyfile_edits import create_key, revoke_key
from serve_app.cli.output import results, say, warn
from serve_app.cli.running import NotRunning, connected, launcher
from serve_app.cli.status_table import aligned
from serve_app.config.file import App, of_kind, parse_apps
from serve_app.config.remembered import default_keys_path, recall
from serve_app.errors import ConfigError

app = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)
File = Annotated[
    Path | None,
    typer.Option(
        help="The key file. Default: the running server's, or that of one with no config."
    ),
]
_HEADS = (
    "NAME",
    "STORED",
    "ADMIN",
    "MODELS",
    "PER MINUTE",
    "AT ONCE",
    "TOKENS A DAY",
    "EXPIRES",
    "WEIGHT",
)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="Shown in logs and usage.")],
    file: File = None,
    admin: Annotated[
        bool, typer.Option("--admin", help="Let it see all usage, and add and remove models.")
    ] = False,
    model: Annotated[
        list[str] | None, typer.Option(help="Allow only this model. Can be repeated.")
    ] = None,
    requests_per_minute: Annotated[float | None, typer.Option(help="Limit its rate.")] = None,
    max_concurrent: Annotated[int | None, typer.Option(help="Limit its open requests.")] = None,
    tokens_per_day: Annotated[int | None, typer.Option(help="Limit its tokens.")] = None,
    expires: Annotated[
        str | None, typer.Option(help="A date or a time in UTC, or days from now, such as 30d.")
    ] = None,
    weight: Annotated[
        float | None, typer.Option(help="Its share of a busy model. Other keys have 1.")
    ] = None,
) -> None:
    """Make a key and print it. The file, which is made if need be, gets only its hash."""
    if not name.isprintable():
        raise ConfigError("a key's name must be one line of text")
    limits = {
        "admin": admin or None,
        "models": model or None,
        "requests_per_minute": requests_per_minute,
        "max_concurrent": max_concurrent,
        "tokens_per_day": tokens_per_day,
        "expires": expires and _moment(expires),
        "weight": weight,
    }
    with _key_file(file, adopts=True) as path:
        secret = create_key(path, name, {k: v for k, v in limits.items() if v is not None})
        say(f"Added {name} to {path}. Its secret is shown only this once.")
    print(secret)


@app.command("list")
def list_keys(file: File = None) -> None:
    """Show each key's name and limits, and never a secret."""
    with _key_file(file) as path:
        found = read_keys(path)
    results.print(aligned(_HEADS, [_row(entry) for entry in found.entries]) or "No keys.")
    for fault in found.faults:
        warn(fault)


@app.command()
def revoke(name: Annotated[str, typer.Argument(help="The key's name.")], file: File = None) -> None:
    """Remove a key. A running server refuses it within a second."""
    with _key_file(file) as path:
        revoke_key(path, name)
    results.print(f"Revoked {name}.")


def _moment(text: str) -> str:
    if match := re.fullmatch(r"(\d{1,5})d", text, re.ASCII):
        return (datetime.now(UTC) + timedelta(int(match[1]))).strftime("%Y-%m-%dT%H:%M:%SZ")
    try:
        return datetime.fromisoformat(text).isoformat()
    except ValueError:
        raise ConfigError("--expires takes 2027-03-01, 2027-03-01T18:00, or days: 30d") from None


def _row(entry: KeyEntry) -> list[str]:
    expires = entry.expires and f"{entry.expires.astimezone(UTC):%Y-%m-%d %H:%M}"
    if entry.expires and entry.expires <= datetime.now(UTC):
        expires = f"{expires} (expired)"
    rate = entry.requests_per_minute and f"{entry.requests_per_minute:g}"
    cells = (entry.admin and "yes", ", ".join(entry.models or ["all"]), rate, entry.max_concurrent)
    tokens = entry.tokens_per_day and f"{entry.tokens_per_day:,}"
    stored = "hash" if entry.hash else "plain"
    shown = (*cells, tokens, expires, f"{entry.weight:g}")
    return [entry.name, stored, *(str(cell or "-") for cell in shown)]


@contextlib.contextmanager
def _key_file(given: Path | None, *, adopts: bool = False) -> Iterator[Path]:
    """With `adopts`, a running server that has no config begins to use the file afterwards."""
    if given:
        yield given
        return
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(connected(None))
        except NotRunning:
            yield _named_by(recall().apps) or default_keys_path()
            return
        from serve_app.cluster.launcher import edits

        apps = edits.live_config()["applications"]
        if path := _named_by(apps):
            yield path
            return
        if not edits.remembers():
            raise ConfigError("the server has no `api_keys_file`; give --file, and name it there")
        yield default_keys_path()
        if adopts:
            say("From now on, clients of this server need a key.")
            ingress = of_kind("ingress", apps)[0]
            args = (ingress.get("args") or {}) | {"api_keys_file": str(default_keys_path())}
            file = parse_apps("keys", [ingress | {"args": args}])
            edits.apply_file(file, file.ingresses, say)


def _named_by(apps: list[App]) -> Path | None:
    for ingress in of_kind("ingress", apps):
        if name := (ingress.get("args") or {}).get("api_keys_file"):
            if (path := Path(name).expanduser()).is_absolute():
                return path
            if (record := launcher(None)) and record.private and (process := record.process()):
                return process.cwd() / path
            raise ConfigError(f"the server's key file is {name} in its own folder; give --file")
    return None
