"""Checks a JSON value against an app's schema, in bounded time and memory.

The library never sees a reference. Local ones are written out first, as deep as the value goes and within a
limit, and any other makes the schema unusable. So nothing is fetched and nothing recurses, and the work is at
most the schema's size times the value's. Patterns run on an engine that does not backtrack.
"""

import functools
import json
from typing import Any, NamedTuple
from urllib.parse import unquote

import jsonschema_rs
import msgspec

from servedby.dialects.base import WRONG_FORM

LONGEST_SCHEMA = 128 * 1024  # Bytes. The largest tools of coding agents take a few thousand.
LONGEST_VALUE = 1024 * 1024  # Characters.
MOST_NODES = 10_000  # Of a schema with its references written out.
MOST_VALUES = 20_000
BYTES_A_NODE = 32  # A long text or list counts as several nodes, or several values.
DEEPEST = 32
MOST_PATTERNS = 16
MOST_DIGITS = 20  # Of a whole number. Longer ones are slow to compare.

# A pair of a schema's node and a value is one unit of work. A reply may take this many, which has taken
# about a second at worst. An agent's call takes about a hundred.
MOST_WORK = 1_000_000
WORK_OF_A_PATTERN = 50  # For each character.
NODES_OF_A_DIVISION = 64  # `multipleOf` divides exactly, which is slow.

_PATTERN_LIMITS = jsonschema_rs.RegexOptions(size_limit=64 * 1024, dfa_size_limit=16 * 1024)

# Keywords that hold schemas. With 1, they apply to the value's members, and with 0 to the value itself.
_HOLD_SCHEMAS = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "not", "if", "then", "else"), 0),
    **dict.fromkeys(("items", "prefixItems", "additionalItems", "contains"), 1),
    **dict.fromkeys(("additionalProperties", "propertyNames"), 1),
}
_HOLD_NAMED_SCHEMAS = {"properties": 1, "patternProperties": 1, "dependentSchemas": 0, "dependencies": 0}
_ASSERTIONS = frozenset(
    (
        *("type", "enum", "const", "required", "dependentRequired", "pattern", "uniqueItems", "multipleOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
        *("minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties"),
    )
)
# The work that these take has no simple bound.
_REFUSED = frozenset(("$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"))


class Skipped(Exception):
    """The value or the schema is too large to check, or the schema is not usable."""


class _Compiled(NamedTuple):
    validator: jsonschema_rs.Validator
    nodes: int
    patterns: int
    unique_lists: int


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _short_integer(digits: str) -> int:
    if len(digits) > MOST_DIGITS:
        raise Skipped
    return int(digits)


# Unlike msgspec, it can stop after the first value.
_decoder = json.JSONDecoder(parse_constant=_refuse_constant, parse_int=_short_integer)


def first_value(text: str) -> tuple[Any, str]:
    """The JSON value that a text starts with, and what follows it. Raises ValueError or ``Skipped``."""
    if len(text) > LONGEST_VALUE:
        raise Skipped
    text = text.strip()
    try:
        value, end = _decoder.raw_decode(text)
    except RecursionError:
        raise Skipped from None
    return value, text[end:]


def fits(value: Any, characters: int, schema: bytes | msgspec.Raw, most_work: int = MOST_WORK) -> bool:
    """``characters`` is the length of the value's text. Raises ``Skipped``."""
    values, depth = _size_of(value)
    compiled = _compile(bytes(schema), depth) if len(schema) <= LONGEST_SCHEMA else None
    if compiled is None:
        raise Skipped
    pairs = compiled.nodes * (values + characters // BYTES_A_NODE) + compiled.unique_lists * values**2
    if pairs + compiled.patterns * characters * WORK_OF_A_PATTERN > most_work:
        raise Skipped
    try:
        return compiled.validator.is_valid(value)
    except ValueError:  # The library takes no text with half of a surrogate pair.
        raise Skipped from None


def _size_of(value: Any) -> tuple[int, int]:
    """How many values it holds, and how deep they go."""
    count, level = 0, [value]
    for depth in range(DEEPEST):
        count += len(level)
        if count > MOST_VALUES:
            break
        members = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        level = [member for each in members for member in each]
        if not level:
            return count, depth
    raise Skipped


@functools.lru_cache(maxsize=128)
def _compile(schema: bytes, depth: int) -> _Compiled | None:
    try:
        root = msgspec.json.decode(schema)
        writer = _Expansion(root)
        expanded = writer.expand(root, depth, 0) | {name: root[name] for name in root.keys() & {"$schema"}}
        validator = jsonschema_rs.validator_for(expanded, offline=True, pattern_options=_PATTERN_LIMITS)
    except (Skipped, jsonschema_rs.ReferencingError, *WRONG_FORM):
        return None
    return _Compiled(validator, writer.nodes, writer.patterns, writer.unique_lists)


class _Expansion:
    """Writes a schema out with no references, and with only the keywords that can fail a value."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self.nodes = 0
        self.patterns = 0
        self.unique_lists = 0

    def expand(self, schema: Any, depth: int, nesting: int) -> Any:
        """``depth`` is how many more levels the value has. Deeper parts of the schema are left out."""
        self._count(schema if isinstance(schema, str) else "")
        if nesting > 2 * DEEPEST:
            raise Skipped
        if isinstance(schema, list):
            return [self.expand(each, depth, nesting + 1) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if depth < 0:
            return {}
        if not _REFUSED.isdisjoint(schema):
            raise Skipped

        expanded = self._assertions(schema)
        for keyword in schema.keys() & _HOLD_SCHEMAS:
            expanded[keyword] = self.expand(schema[keyword], depth - _HOLD_SCHEMAS[keyword], nesting + 1)
        for keyword in schema.keys() & _HOLD_NAMED_SCHEMAS:
            self._count(list(schema[keyword]))
            below = depth - _HOLD_NAMED_SCHEMAS[keyword]
            expanded[keyword] = {
                name: self.expand(each, below, nesting + 1) for name, each in schema[keyword].items()
            }

        if "$ref" in schema:
            expanded = {"allOf": [self.expand(self._find(schema["$ref"]), depth, nesting + 1), expanded]}
        # Gemini's schemas are OpenAPI's, which allow null in this way.
        return {"anyOf": [{"type": "null"}, expanded]} if schema.get("nullable") is True else expanded

    def _assertions(self, schema: dict[str, Any]) -> dict[str, Any]:
        kept = {keyword: schema[keyword] for keyword in _ASSERTIONS.intersection(schema)}
        self.nodes += len(kept.get("enum", ())) + NODES_OF_A_DIVISION * ("multipleOf" in kept)
        self._count(kept)
        self.unique_lists += bool(kept.get("uniqueItems"))
        self.patterns += ("pattern" in schema) + len(schema.get("patternProperties", ()))
        if self.patterns > MOST_PATTERNS:
            raise Skipped

        # Gemini writes a type in capitals, and then lists even numbers as texts.
        if isinstance(kind := kept.get("type"), str) and kind.isupper():
            kept["type"] = kind.lower()
            if kind != "STRING":
                kept.pop("enum", None)
        return kept

    def _count(self, part: Any) -> None:
        self.nodes += 1 + len(msgspec.json.encode(part)) // BYTES_A_NODE
        if self.nodes > MOST_NODES:
            raise Skipped

    def _find(self, reference: str) -> Any:
        start, *steps = unquote(reference).split("/")
        if start != "#":
            raise Skipped
        found = self._root
        for step in steps:
            found = found[
                int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")
            ]
        return found
