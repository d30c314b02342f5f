"""JSON schemas: random ones, and those that pydantic and zod write.

zod_schemas.json holds the output of zod 4's `toJSONSchema`, of zod-to-json-schema for zod 3, and
of the openai package's helper.
"""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())


class Colour(Enum):
    RED, BLUE = "red", "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour = Field(description="Its coat.")


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    share: float = Field(gt=0.25, le=0.5)


class Route(BaseModel):
    start: tuple[bool, Literal[1, 2]]
    step: int = Field(multiple_of=5, ge=11, le=40)
    code: str = Field(pattern=r"^[A-Z]{2}\d$")
    then: "Route | None" = None


class Scores(BaseModel):
    by_colour: dict[Colour, bool]
    best: float | None = Field(ge=-1, le=1)


class Order(BaseModel):
    price: float = Field(gt=0)
    latitude: float = Field(ge=-90, le=-45.5)
    fee: float = Field(ge=0.5, multiple_of=0.25)
    note: str = Field(max_length=10_000)


PYDANTIC = {model.__name__: model.model_json_schema() for model in (Owner, Route, Scores, Order)}
_VALUES = [None, True, False, 0, 1, 2, 2.5, "a", "b", [], [1], {}, {"a": 1}]
_LEAVES = [
    *({"type": kind} for kind in ("boolean", "null", ["boolean", "null"])),
    {"type": "string", "maxLength": 2},
    {"type": "string", "pattern": "^[ab]{1,2}$"},
    {"type": "integer", "minimum": -2, "maximum": 7},
    {"type": "integer", "minimum": 0, "maximum": 30, "multipleOf": 3},
    {"type": "number", "exclusiveMinimum": 1, "maximum": 2.5},
]
_RULES = [
    *({"type": kind} for kind in ("boolean", "integer", "string", "object", "array")),
    *({"required": [name]} for name in "ab"),
    *({"minimum": 2}, {"exclusiveMaximum": 2}, {"minLength": 2}, {"minItems": 1}, {"const": 1}),
    *({"enum": ["a", True, 2]}, {"properties": {"a": {"type": "boolean"}}}, True, False),
]


def random_range(rng):
    """Some number meets it."""
    low, high = sorted(
        round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 5), rng.randint(0, 3)) * rng.randint(0, 1)
        for _ in "12"
    )
    step = rng.choice([None, None, None, None, 0.01, 0.25, 5, 3, 1.5])
    limits = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): round(high + 7 * (step or 0.001), 3),
    }
    kept = dict(rng.sample(sorted(limits.items()), rng.choice([1, 2, 2])))
    return {"type": "number"} | kept | ({"multipleOf": step} if step else {})


def random_schema(rng, depth=2):
    """Its values are short, so that a model soon finishes one."""

    def inner():
        return random_schema(rng, depth - 1)

    def rule():
        return rng.choice(_RULES)

    shapes = [lambda: rng.choice(_LEAVES), lambda: {"enum": rng.sample(_VALUES, 4)}]
    if depth:
        shapes += [
            lambda: {
                "type": "object",
                "properties": {"a": inner(), "b": inner()},
                "required": rng.sample("ab", rng.randint(0, 2)),
                "additionalProperties": False,
            },
            lambda: {"type": "array", "items": inner(), "maxItems": 2},
            lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
            lambda: {rng.choice(["anyOf", "oneOf"]): [inner(), inner()]},
            lambda: {"allOf": [inner(), rule()]},
            lambda: {"allOf": [inner()], "not": rule()},
            lambda: {"allOf": [inner()], "oneOf": [rule(), rule()]},
            lambda: {"allOf": [inner()], "if": rule(), "then": rule(), "else": rule()},
        ]
    return rng.choice(shapes[2:] or shapes)()
