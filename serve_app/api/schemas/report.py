"""What an engine will not enforce of one schema."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.api.schemas.keywords import add_remark

_LONGEST_NOTE = 1000


@dataclass
class Report:
    shown: bool
    """Whether the model reads the schema, as it does a tool's."""
    enforced: bool = True
    """Whether an engine makes a grammar of it. With a required call, a tool's is only shown."""
    strict: bool = False
    unenforced: dict[str, str] = field(default_factory=dict)
    """Keywords that a reply may break, each with an example."""
    unguaranteed: dict[str, str] = field(default_factory=dict)
    """Those for which a strict schema is refused. For the others, its calls are held."""
    narrowed: set[str] = field(default_factory=set)
    """Keywords that hold a reply to less than they allow."""
    lost: list[str] = field(default_factory=list)
    """Rules without which a reply would hardly ever be right."""

    @property
    def guaranteed(self) -> bool:
        """Whether a rule is worth a narrower or less readable form."""
        return self.strict and self.enforced

    def note(self, name: str, rule: Any) -> None:
        if name not in self.unguaranteed:
            self.unguaranteed[name] = _written(name, rule)[:_LONGEST_NOTE]
        self.leave_to_check(name, rule)

    def leave_to_check(self, name: str, rule: Any) -> None:
        if name not in self.unenforced:
            self.unenforced[name] = _written(name, rule)[:_LONGEST_NOTE]

    def describe(self, schema: Json, name: str, rule: Any) -> None:
        """Tells the model of a rule that the engine does not get."""
        add_remark(schema, _written(name, rule))

    def drop(self, schema: Json, name: str) -> None:
        self.note(name, schema[name])
        self.describe(schema, name, schema.pop(name))

    def lose(self, schema: Json, *names: str) -> None:
        self.lost.append(", ".join(_written(name, schema[name]) for name in names))
        for name in names:
            self.drop(schema, name)


def _written(name: str, rule: Any) -> str:
    return f"{name}: {rule if isinstance(rule, str) else orjson.dumps(rule).decode()}"
