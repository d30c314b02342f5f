"""YAML that remembers the line of each key, and refuses what YAML would silently drop."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from serve_app.config.settings import KeyPath, dotted
from serve_app.config.syntax import NO_BREAK, explain, has_no_break_space
from serve_app.config.text import read_text
from serve_app.errors import ConfigError


@dataclass(frozen=True)
class Document:
    name: str
    data: Any
    lines: dict[KeyPath, int]
    root: yaml.Node | None = None

    def at(self, path: KeyPath) -> str:
        """`file:line` of the key, or of the nearest key above it."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}:{self.lines[path]}" if path else self.name

    def integers(self, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
        """Each integer below this key, as it was typed, with its path from there."""
        node = self.root
        for part in path:
            node = _children(node).get(part)
        return _integers(node, (), set())


class _Constructor(yaml.constructor.SafeConstructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, ValueError):
            # PyYAML assumes that a value fits its tag, which `!!bool x` and 2024-13-45 do not.
            kind = node.tag.rpartition(":")[2]
            problem = f"this is not a valid {kind}; put the value in quotes, with no !! tag"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def read_document(path: Path) -> Document:
    text = read_text(path)
    try:
        roots = list(yaml.compose_all(text, yaml.SafeLoader))
        if (embedded := _serve_config_in(roots, path)) is not None:
            text = embedded
            roots = list(yaml.compose_all(text, yaml.SafeLoader))
        root = _only(roots, text, path)
        lines: dict[KeyPath, int] = {}
        _index(root, (), lines, str(path), set())
        return Document(str(path), root and _Constructor().construct_document(root), lines, root)
    except yaml.MarkedYAMLError as error:
        line, problem = explain(error, text)
        raise ConfigError(f"{path}:{line}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(
            f"{path}:{line}: remove the control character U+{error.character:04X}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: this is not a usable YAML file: {error}") from None


def _serve_config_in(manifests: list[yaml.Node], path: Path) -> str | None:
    """The config inside a RayService, padded with blank lines to keep the file's line numbers."""
    found = None
    for manifest in manifests:
        fields = _children(manifest)
        kind, config = fields.get("kind"), _children(fields.get("spec")).get("serveConfigV2")
        if not (config or (kind and kind.value == "RayService")):
            continue
        where = f"{path}:{manifest.start_mark.line + 1}"
        if found is not None:
            raise ConfigError(f"{where}: this is a second RayService; give each its own file")
        # The folded style, `>`, would join the config's lines.
        if not (isinstance(config, yaml.ScalarNode) and config.value and config.style != ">"):
            raise ConfigError(
                f"{where}: this RayService needs its Serve config as text, under `spec` and "
                "`serveConfigV2: |`"
            )
        found = "\n" * (config.start_mark.line + (config.style == "|")) + str(config.value)
    return found


def _only(roots: list[yaml.Node], text: str, path: Path) -> yaml.Node | None:
    if len(roots) > 1:
        marker = text.find("\n---", roots[0].end_mark.index - 1) + 1
        line = text.count("\n", 0, marker) + 1
        raise ConfigError(
            f"{path}:{line}: `---` starts a second document, and Serve reads only files with "
            "one; remove it"
        )
    return roots[0] if roots else None


def _children(node: yaml.Node | None) -> dict[str | int, yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): value for key, value in node.value}
    return dict(enumerate(node.value)) if isinstance(node, yaml.SequenceNode) else {}


def _integers(
    node: yaml.Node | None, path: KeyPath, seen: set[int]
) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith(":int"):
        yield path, node.value
    elif id(node) not in seen:
        seen.add(id(node))
        for part, child in _children(node).items():
            yield from _integers(child, (*path, part), seen)


def _index(
    node: yaml.Node | None, path: KeyPath, lines: dict[KeyPath, int], name: str, seen: set[int]
) -> None:
    if id(node) in seen:
        return  # An alias: its lines are those of its anchor.
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        if node.style is None and has_no_break_space(node.value):
            raise ConfigError(f"{name}:{node.start_mark.line + 1}: {NO_BREAK}")
    elif isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            lines[*path, position] = item.start_mark.line + 1
            _index(item, (*path, position), lines, name, seen)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _index(key, path, {}, name, seen)
            here, line = (*path, str(key.value)), key.start_mark.line + 1
            if here in lines and key.value != "<<":
                raise ConfigError(
                    f"{name}:{line}: {dotted(here[-1:])} is already set on line {lines[here]}; "
                    "remove one of the two"
                )
            lines[here] = line
            _index(value, here, lines, name, seen)
