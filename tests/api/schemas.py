"""Seeded random JSON schemas and values: small ones over every keyword, and ones that are made to cost."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import Any

Json = dict[str, Any]

NAMES = ["a", "b", "xy"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")]


def value(random: Random, depth: int = 2) -> Any:
    kind = random.random()
    if depth == 0 or kind < 0.4:
        return random.choice(
            [None, True, False, 0, 1, 1.0, 2, 2.5, -3, "", "a", "ab", "é1", "2024-02-29", "2023-02-29"]
        )
    if kind < 0.7:
        return [value(random, depth - 1) for _ in range(random.randrange(4))]
    return {name: value(random, depth - 1) for name in random.sample(NAMES, random.randrange(4))}


def small(random: Random, depth: int = 2, enforceable: bool = False) -> Any:
    """With `enforceable`, only keywords that a grammar holds in any combination."""
    if depth < 0:
        return random.choice([True, True, False, {"type": random.choice(TYPES)}])

    def inner() -> Any:
        return small(random, depth - 1, enforceable)

    def several() -> list[Any]:
        return [inner() for _ in range(random.randint(1, 3))]

    def named(names: list[str]) -> Json:
        return {name: inner() for name in random.sample(names, 2)}

    makers: dict[str, Callable[[], Any]] = {
        "type": lambda: random.sample(TYPES, random.randint(1, 4)),
        "required": lambda: random.sample(NAMES, 1),
        "properties": lambda: named(NAMES),
        "minimum": lambda: random.choice([-3, 0]),
        "exclusiveMaximum": lambda: random.choice([1, 2.5]),
        "maxLength": lambda: random.randint(1, 3),
        "maxItems": lambda: random.randint(0, 2),
    }
    makers |= dict.fromkeys(["allOf", "anyOf", "prefixItems"], several)
    makers |= dict.fromkeys(["items", "additionalProperties"], inner)
    if not enforceable:
        makers |= dict.fromkeys([*COUNTS, "minContains", "maxContains"], lambda: random.randrange(3))
        makers |= dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], inner)
        makers |= dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], inner)
        makers |= {
            "oneOf": several,
            "const": lambda: value(random, 1),
            "enum": lambda: [value(random, 1) for _ in range(5)],
            "multipleOf": lambda: random.choice([2, 0.5]),
            "pattern": lambda: random.choice(["^a", "b$", "^(?!a)", r"\d"]),
            "format": lambda: random.choice(["date", "unheard-of"]),
            "uniqueItems": lambda: True,
            "patternProperties": lambda: named(["^x", "^a$", "y"]),
            "dependentRequired": lambda: {"a": ["b"]},
            "dependentSchemas": lambda: named(NAMES),
        }
    return {keyword: makers[keyword]() for keyword in random.sample(sorted(makers), random.randint(1, 3))}


def reference(number: int) -> Json:
    return {"$ref": f"#/$defs/{number}"}


LINKS: list[Callable[[Json, int], Json]] = [
    lambda rest, _: rest,
    lambda rest, _: {"items": rest, "minItems": 1},
    lambda rest, _: {"allOf": [rest, rest]},
    lambda rest, _: {"anyOf": [rest, rest | {"minLength": 1}]},
    lambda rest, _: {"oneOf": [{"items": rest}, {"items": rest}]},
    lambda rest, _: {"not": {"not": rest}},
    lambda rest, _: {"properties": {"a": rest, "b": rest}, "required": ["a"]},
    lambda rest, number: rest | {"anyOf": [{"required": [f"a{number}"]}, {"required": [f"b{number}"]}]},
    lambda rest, number: {"allOf": [rest, {"items": reference(number)}], "items": reference(0)},
]
LEAVES: list[Callable[[int], Json]] = [
    lambda size: {"type": "string", "pattern": f"^{'a?' * size}$"},
    lambda size: {"type": "string", "pattern": f"^((a?b?){{{size}}}c?){{{size}}}$"},
    lambda size: {"type": "string", "pattern": f"(a|b)*a(a|b){{{size}}}$", "minLength": size},
    lambda size: {"type": "string", "pattern": r"\p{L}?" * min(size, 300)},
    lambda size: {"type": "string", "pattern": "(" * size + "a" + ")*" * size},
    lambda size: {"anyOf": [{"type": "string", "pattern": f"^{'a?' * 1000}{n}$"} for n in range(min(size, 300))]},
    lambda size: {"anyOf": [{"type": "string", "maxLength": n} for n in range(size)]},
    lambda size: {"anyOf": [{"format": "uri", "minLength": n} for n in range(size)]},
    lambda size: {"anyOf": [{"type": "number", "minimum": n * 1e-300, "maximum": 1e300} for n in range(size)]},
    lambda size: {"oneOf": [{"const": n / 7} for n in range(size)]},
    lambda size: {"enum": [f"{n:x}" for n in range(size)], "pattern": "[a-f]", "format": "hostname"},
    lambda size: {"enum": [[n] for n in range(size)]},
    lambda size: {"const": "a" * 20 * size},
    lambda size: {"type": "integer", "allOf": [{"multipleOf": n + size} for n in range(min(size, 50))]},
    lambda size: {"type": "integer", "minimum": size, "maximum": 9 * size**2, "multipleOf": size**2 - 1},
    lambda size: {"type": "string", "allOf": [{"pattern": f"[{n % 10}-9a-f].{{{n}}}"} for n in range(min(size, 50))]},
    lambda size: {"format": "ipv6", "pattern": f"(.*[a-f].{{{size % 23}}}){{3}}", "minLength": 9, "maxLength": size},
    lambda size: {"type": "array", "minItems": size, "maxItems": 2 * size, "items": {"maxItems": size}},
    lambda size: {"type": "array", "prefixItems": [{"type": "null"}] * size},
    lambda size: {"type": "object", "properties": {f"p{n}": reference(0) for n in range(size)}, "minProperties": 1},
    lambda size: {"type": "object", "required": [f"p{n}" for n in range(size)]},
    lambda size: {"type": "object", "patternProperties": {f"^p{n}$": {} for n in range(size)}},
]


def costly(random: Random, leaf: Callable[[int], Json]) -> Json:
    """A chain of definitions, which may double at each link, and a leaf that may be large."""
    length = random.choice([0, 0, 0, 3, 30, 60, 3000])
    links = random.sample(LINKS, 2)
    definitions = {str(number): random.choice(links)(reference(number + 1), number) for number in range(length)}
    definitions[str(length)] = leaf(random.choice([20, 200, 1000, 3000, 9000, 20_000]))
    return {"type": "object", "properties": {"it": reference(0)}, "required": ["it"], "$defs": definitions}
