"""Adds and removes entries of the key file, and leaves the rest of its text as it was typed."""

import os
import secrets
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml
from filelock import FileLock

from serve_app.api.access.keyfile import VERSION, KeyEntry, Loader, hash_of, read_document
from serve_app.config.saving import save
from serve_app.config.text import read_text
from serve_app.errors import ConfigError

_EMPTY = f"version: {VERSION}\nkeys: []\n"


def create_key(path: Path, name: str, limits: Mapping[str, Any]) -> str:
    """Returns the new secret, of which the file gets only the hash."""
    secret = f"sk-{secrets.token_hex(24)}"
    fields = {"name": name, "hash": hash_of(secret.encode()), **limits}
    KeyEntry.parse(fields)
    with _locked(path) as real:
        if name in _names(real):
            raise ConfigError(f"{path} has a key called {name!r}; revoke it, or use another name")
        _rewrite(real, lambda _: True, [fields])
    return secret


def revoke_key(path: Path, name: str) -> None:
    """Removes every entry of that name."""
    read_text(path)
    with _locked(path) as real:
        if name not in (names := _names(real)):
            known = ", ".join(map(repr, filter(None, names))) or "none"
            raise ConfigError(f"{path} has no key called {name!r}; it has {known}")
        _rewrite(real, lambda place: names[place] != name, [])


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    real = path.resolve()
    try:
        real.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(real.with_name(f".{real.name}.lock")):
            yield real
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _names(path: Path) -> list[object]:
    document = (read_document(path) if path.exists() else None) or {"keys": []}
    listed = document.get("keys") if isinstance(document, dict) else None
    if not isinstance(listed, list) and listed != "":
        raise ConfigError(f"{path} is not a key file; it needs a list under `keys:`")
    if document.get("version", "1") not in ("1", VERSION):
        raise ConfigError(f"a later release of Drover wrote {path}; use that")
    return [entry.get("name") if isinstance(entry, dict) else None for entry in listed]


def _rewrite(path: Path, keeps: Callable[[int], bool], added: list[dict[str, Any]]) -> None:
    text = read_text(path) if path.exists() else ""
    if not any(yaml.load_all(text, Loader)):
        text = _EMPTY + "".join(f"{line}\n" for line in text.splitlines() if line.startswith("#"))
    root = next(n for n in yaml.compose_all(text, Loader) if isinstance(n, yaml.MappingNode))
    fields = {name.value: value for name, value in root.value}
    entries = list(fields["keys"].value)
    kept = [entry for place, entry in enumerate(entries) if keeps(place)]
    new = yaml.safe_dump(added, sort_keys=False, allow_unicode=True) if added else ""

    fresh: Any = yaml.compose(f"version: {VERSION}\nkeys:\n{new or '  []'}", Loader)
    fresh.value[1][1].value[:0] = kept
    fresh.value[1][1].flow_style = False
    fresh.value += [pair for pair in root.value if pair[0].value not in ("version", "keys")]
    whole = yaml.serialize(fresh, Dumper=yaml.BaseDumper, allow_unicode=True)

    # Writing the whole file again loses its comments, so single lines change where that is right.
    edited = _with_lines_changed(text, root, [e for e in entries if e not in kept], new)
    with suppress(yaml.YAMLError):
        if list(filter(None, yaml.load_all(edited, Loader))) == [yaml.load(whole, Loader)]:
            whole = edited
    before = path.stat() if path.exists() else None
    save(path, whole, stat.S_IMODE(before.st_mode) if before else 0o600)
    if before and os.geteuid() == 0:  # After sudo, the server's user must still be able to read it.
        os.chown(path, before.st_uid, before.st_gid)


def _with_lines_changed(text: str, root: yaml.MappingNode, gone: list[yaml.Node], new: str) -> str:
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
    fields = {name.value: (name, value) for name, value in root.value}
    name, listed = fields["keys"]
    for entry in gone:
        for number in range(entry.start_mark.line, _last_line(entry) + 1):
            lines[number] = ""
    if listed.value:
        lines[_last_line(listed)] += indent(new, " " * listed.start_mark.column)
    if not listed.value or len(gone) == len(listed.value):
        lines[name.start_mark.line] = f"keys:\n{indent(new, '  ')}" if new else "keys: []\n"
    if "version" in fields:
        lines[fields["version"][0].start_mark.line] = f"version: {VERSION}\n"
    else:
        lines[name.start_mark.line] = f"version: {VERSION}\n{lines[name.start_mark.line]}"
    return "".join(lines)


def _last_line(node: yaml.Node) -> int:
    """A block's own end mark lies beyond the comments that follow it."""
    if isinstance(node, yaml.CollectionNode) and node.value and not node.flow_style:
        last = node.value[-1]
        return _last_line(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.line - (node.end_mark.column == 0))
