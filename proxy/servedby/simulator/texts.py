"""Made-up JSON that fits a schema."""

from random import Random
from typing import Any

from servedby.check.texts import prose
from servedby.dialects.base import Json

DEEPEST_EXAMPLE = 6  # A schema may refer to itself.


def example(schema: Any, rng: Random, definitions: Json | None = None, depth: int = 0) -> Any:
    """A value that fits a JSON schema of the usual kind. An object gets only its required properties."""
    if not isinstance(schema, dict) or depth > DEEPEST_EXAMPLE:
        return None
    definitions = definitions or schema.get("$defs") or schema.get("definitions")

    def inner(part: Any) -> Any:
        return example(part, rng, definitions, depth + 1)

    if reference := schema.get("$ref"):
        return inner((definitions or {}).get(reference.rpartition("/")[2]))
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return inner(choices[0])
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]

    kind = schema.get("type", "object")
    match (kind[0] if isinstance(kind, list) else kind).lower():
        case "object":
            properties = schema.get("properties", {})
            return {name: inner(properties.get(name)) for name in schema.get("required", ())}
        case "array":
            return [inner(schema.get("items")) for _ in range(schema.get("minItems", 1))]
        case "string":
            return prose(1, rng).ljust(schema.get("minLength", 0), ".")[: schema.get("maxLength")]
        case "integer" | "number":
            return schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
        case other:
            return True if other == "boolean" else None
