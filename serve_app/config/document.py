"""YAML that remembers the line of each key, and refuses what YAML would silently drop."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from serve_app.config.settings import KeyPath, dotted
from serve_app.config.text import read_text
from serve_app.errors import ConfigError


@dataclass(frozen=True)
class Document:
    name: str
    data: Any
    lines: dict[KeyPath, int]

    def at(self, path: KeyPath) -> str:
        """`file:line` of the key, or of the nearest key above it."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines[path]}" if path else self.name


def read_document(path: Path) -> Document:
    text = read_text(path)
    try:
        text = _serve_config_in(text) or text
        lines: dict[KeyPath, int] = {}
        _index(yaml.compose(text, yaml.SafeLoader), (), lines, str(path), set())
        return Document(str(path), yaml.safe_load(text), lines)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "\t" in "".join(text.split("\n")[line : line + 1]):
            problem = "YAML does not allow a tab here; use spaces"
        raise ConfigError(f"{path}:{line + 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{path}:{line}: remove the control character {error.character!r}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: this is not a usable YAML file: {error}") from None


def _serve_config_in(text: str) -> str | None:
    """A RayService's config, moved down so that its lines have the file's numbers."""
    for manifest in yaml.compose_all(text, yaml.SafeLoader):
        config = _child(_child(manifest, "spec"), "serveConfigV2")
        if isinstance(config, yaml.ScalarNode):
            return "\n" * (config.start_mark.line + (config.style == "|")) + str(config.value)
    return None


def _child(node: yaml.Node | None, name: str) -> yaml.Node | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((value for key, value in pairs if key.value == name), None)


def _index(
    node: yaml.Node | None, path: KeyPath, lines: dict[KeyPath, int], name: str, seen: set[int]
) -> None:
    if id(node) in seen:
        return  # An alias: its lines are those of its anchor.
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            lines[*path, position] = item.start_mark.line + 1
            _index(item, (*path, position), lines, name, seen)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            here, line = (*path, str(key.value)), key.start_mark.line + 1
            if here in lines and key.value != "<<":
                raise ConfigError(
                    f"{name}:{line}: {dotted(here[-1:])} is already set on line {lines[here]}; "
                    "remove one of the two"
                )
            lines[here] = line
            _index(value, here, lines, name, seen)
