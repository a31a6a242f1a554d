"""Reads YAML into msgspec structs, with errors that name the line, the key and the cause.

The wanted type decides how a scalar is read, not YAML's guess: ``model: 4.10`` is the text "4.10", and
``reasoning_effort: off`` is not a boolean.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from servedby.config.values import suggestion
from servedby.errors import UserError

MAX_DEPTH = 32
MAX_VALUES = 200_000  # Counted with aliases expanded. A thousand targets need about a tenth of this.

# Text pasted from a web page may have one. It looks like a space, but YAML does not take it as one.
_NO_BREAK_SPACE = re.compile(r"(?m)^[^#\n]*\N{NO-BREAK SPACE}")

Parsers = Mapping[type, Callable[[str], object]]


class YamlValue(msgspec.Struct):
    """A part of the document, and where it was written."""

    content: "dict[str, YamlValue] | list[YamlValue] | str | None"
    node: yaml.Node
    key: str

    @property
    def is_blank(self) -> bool:
        """Nothing was written, not even null."""
        return self.content is None and not self.node.value

    def error(self, cause: str) -> UserError:
        return UserError(": ".join(filter(None, (f"line {self.node.start_mark.line + 1}", self.key, cause))))

    def entries(self) -> "dict[str, YamlValue]":
        """A section whose lines are all commented out has none."""
        if not isinstance(self.content, dict | None):
            raise self.error("expected a mapping of `key: value` lines")
        return self.content or {}

    def items(self) -> "list[YamlValue]":
        if not isinstance(self.content, list | None):
            raise self.error("expected a list; start each entry with `- `")
        return self.content or []


def parse(text: str) -> YamlValue:
    try:
        if (root := yaml.compose(text, Loader=yaml.SafeLoader)) is None:
            raise UserError("the file is empty")
        return _expand(root, "", 0, itertools.count())
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if pasted := _NO_BREAK_SPACE.search(text):
            line = text.count("\n", 0, pasted.start()) + 1
            cause = "replace its no-break space with a plain one"
        raise UserError(f"line {line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UserError("not valid YAML: a control character, or a \\U escape names no character") from None
    except RecursionError:
        raise UserError(f"nested more than {MAX_DEPTH} levels deep") from None


def _expand(node: yaml.Node, key: str, depth: int, counter: Iterator[int]) -> YamlValue:
    """Follow aliases and `<<` merges, within the limits."""
    value = YamlValue(None, node, key)
    if depth > MAX_DEPTH:
        raise RecursionError
    if next(counter) > MAX_VALUES:
        raise UserError(f"more than {MAX_VALUES:,} values once aliases are expanded")

    if isinstance(node, yaml.SequenceNode):
        value.content = [
            _expand(each, f"{key}[{index}]", depth + 1, counter) for index, each in enumerate(node.value)
        ]
    elif isinstance(node, yaml.MappingNode):
        value.content = _mapping(value, depth, counter)
    elif re.search("[\0\ud800-\udfff]", node.value):  # No path or database can hold these.
        raise value.error("holds an escaped NUL or surrogate; type the character itself")
    elif not node.tag.endswith(":null"):
        value.content = node.value
    return value


def _mapping(value: YamlValue, depth: int, counter: Iterator[int]) -> dict[str, YamlValue]:
    own, merged = dict[str, YamlValue](), dict[str, YamlValue]()
    for name, each in value.node.value:
        if not isinstance(_expand(name, value.key, depth, counter).content, str):
            raise value.error("a key must be plain text")
        entry = _expand(each, f"{value.key}.{name.value}".lstrip("."), depth + 1, counter)
        if name.tag.endswith(":merge"):
            for source in entry.items() if isinstance(entry.content, list) else [entry]:
                merged = source.entries() | merged
        elif own.setdefault(name.value, entry) is not entry:
            raise entry.error("this key is given twice")
    return merged | own


def convert(value: YamlValue, wanted: inspect.Type, parsers: Parsers) -> Any:
    """``parsers`` turn text into the types that msgspec does not know."""
    match wanted:
        case inspect.UnionType(types=types):  # Only `X | None` occurs.
            each = next(each for each in types if not isinstance(each, inspect.NoneType))
            return None if value.content is None else convert(value, each, parsers)
        case inspect.StructType():
            return _struct(value, wanted, parsers)
        case inspect.DictType(value_type=each):
            return {key: convert(entry, each, parsers) for key, entry in value.entries().items()}
        case inspect.VarTupleType(item_type=each):
            return tuple(convert(item, each, parsers) for item in value.items())
        case inspect.AnyType():
            return _json(value)

    if not isinstance(value.content, str):
        raise value.error("a value is missing" if value.content is None else "expected a single value")
    try:
        return _scalar(value.content, wanted, parsers)
    except ValueError as error:
        raise value.error(str(error)) from None


def check_part(value: YamlValue, wanted: inspect.Type, parsers: Parsers) -> None:
    """Check what is there, in sections that may still lack required keys."""
    section = wanted.types[0] if isinstance(wanted, inspect.UnionType) else wanted
    if not isinstance(section, inspect.StructType):
        convert(value, wanted, parsers)
        return
    for key, entry in value.entries().items():
        check_part(entry, _field(section, key, entry).type, parsers)


def _field(section: inspect.StructType, key: str, entry: YamlValue) -> inspect.Field:
    fields = {field.name: field for field in section.fields}
    if key.isdecimal():  # In {braces}, a comma starts the next key.
        raise entry.error("unknown key; write numbers with no comma, as in 1000 or 2.5")
    if key not in fields:
        raise entry.error(f"unknown key; {suggestion(key, fields)}")
    return fields[key]


def _struct(value: YamlValue, wanted: inspect.StructType, parsers: Parsers) -> object:
    entries, values = value.entries(), {}
    for key, entry in entries.items():
        field = _field(wanted, key, entry)
        values[key] = convert(entry, field.type, parsers)
        # A forgotten number must not lift a cap on spending.
        if values[key] is None and entry.is_blank and field.default is not None:
            raise entry.error("a value is missing; write null for none")

    if missing := [field.name for field in wanted.fields if field.required and field.name not in entries]:
        absent = YamlValue(None, value.node, f"{value.key}.{missing[0]}".lstrip("."))
        raise absent.error("this key is required")
    try:
        return msgspec.convert(values, wanted.cls)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
        cause = cause.replace("`float`", "a number").replace("`int`", "a whole number")
        raise entries.get(re.split(r"\W", path)[0], value).error(cause[0].lower() + cause[1:]) from None


def _scalar(text: str, wanted: inspect.Type, parsers: Parsers) -> object:
    match wanted:
        case inspect.CustomType(cls=kind) | inspect.DataclassType(cls=kind):
            return parsers[kind](text)
        case inspect.BoolType():
            if text.lower() not in yaml.SafeLoader.bool_values:
                raise ValueError(f"expected true or false, not {text!r}")
            return yaml.SafeLoader.bool_values[text.lower()]
        case inspect.IntType() if re.fullmatch(r"\d{1,3}\.\d{3}", text):
            raise ValueError(f"{text!r} could mean two numbers; write it with no dot")
        case inspect.IntType() | inspect.FloatType():
            with contextlib.suppress(ValueError):
                return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number
            raise ValueError(f"expected a number such as 1000000 or 2.5, not {text!r}")
        case inspect.EnumType(cls=choices) | inspect.LiteralType(values=choices):
            if text not in (allowed := list(map(str, choices))):
                raise ValueError(f"{text!r} is not allowed; {suggestion(text, allowed)}")
    return text.strip()


def _json(value: YamlValue) -> object:
    if isinstance(value.content, dict):
        return {key: _json(entry) for key, entry in value.content.items()}
    if isinstance(value.content, list):
        return list(map(_json, value.content))
    if not value.node.tag.endswith((":bool", ":int", ":float")):
        return value.content
    if re.match(r"[-+]?(0\d|\d+:)", value.node.value):  # YAML reads 010 as 8, and 12:30 as 750.
        raise value.error("not a plain number; put it in quotes to send it as text")

    with contextlib.suppress(ValueError, LookupError, OverflowError, yaml.YAMLError):
        if math.isfinite(scalar := yaml.constructor.SafeConstructor().construct_object(value.node)):
            return scalar
    raise value.error("not a value that JSON can hold; put it in quotes to send it as text")
