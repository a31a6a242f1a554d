"""Reads YAML into msgspec structs, with errors that name the line, the key and the cause.

The wanted type decides how a scalar is read, not YAML's guess: ``model: 4.10`` is the text "4.10", and
``reasoning_effort: off`` is not a boolean.
"""

import contextlib
import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec
import yaml
from msgspec import inspect

from servedby.errors import UserError

MAX_DEPTH = 32
MAX_VALUES = 200_000  # Counted with aliases expanded. A thousand targets need about a tenth of this.

_TAG = "tag:yaml.org,2002:"
_ANY = inspect.AnyType()

# Escapes can write these. No path or database takes a NUL, and UTF-8 has no surrogates.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

T = TypeVar("T")
Parsers = Mapping[type, Callable[[str], object]]


def decode(text: str, kind: type[T], name: str, parsers: Parsers) -> T:
    """Decode one document. ``parsers`` turn text into the types that msgspec does not know."""
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{name}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UserError(f"{name}: not valid YAML: it holds a control character") from None
    except (ValueError, OverflowError):
        raise UserError(f"{name}: not valid YAML: a \\U escape names no character") from None
    except RecursionError:
        raise UserError(f"{name}: nested more than {MAX_DEPTH} levels deep") from None

    if root is None:
        raise UserError(f"{name}: the file is empty")
    result: T = _Reader(name, parsers).read(root, inspect.type_info(kind), ())
    return result


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {', '.join(choices[:30])}" if choices else "there are none"


Where = tuple[str | int, ...]


class _Reader:
    def __init__(self, name: str, parsers: Parsers) -> None:
        self._name = name
        self._parsers = parsers
        self._values = 0

    def read(self, node: yaml.Node, wanted: inspect.Type, where: Where) -> Any:
        self._admit(node, where)
        if isinstance(wanted, inspect.UnionType):  # Only `X | None` occurs.
            if node.tag == _TAG + "null":
                return None
            wanted = next(each for each in wanted.types if not isinstance(each, inspect.NoneType))

        match wanted:
            case inspect.StructType():
                return self._struct(node, wanted, where)
            case inspect.DictType(value_type=each):
                entries = self._entries(node, where)
                return {key: self.read(value, each, (*where, key)) for key, value in entries.items()}
            case inspect.VarTupleType(item_type=each):
                items = self._items(node, where)
                return tuple(self.read(item, each, (*where, index)) for index, item in enumerate(items))
            case inspect.AnyType() if isinstance(node, yaml.MappingNode):
                return self.read(node, inspect.DictType(_ANY, _ANY), where)
            case inspect.AnyType() if isinstance(node, yaml.SequenceNode):
                return list(self.read(node, inspect.VarTupleType(_ANY), where))

        if not isinstance(node, yaml.ScalarNode):
            self._fail(node, where, "expected a single value, not a list or a mapping")
        try:
            return self._scalar(node, wanted)
        except ValueError as error:
            self._fail(node, where, str(error))

    def _scalar(self, node: yaml.ScalarNode, wanted: inspect.Type) -> object:
        text: str = node.value
        if isinstance(wanted, inspect.AnyType):
            return _json_value(node)
        if node.tag == _TAG + "null":
            raise ValueError("a value is missing")

        match wanted:
            case inspect.CustomType(cls=kind):
                return self._parsers[kind](text)
            case inspect.BoolType():
                if text.lower() not in yaml.SafeLoader.bool_values:
                    raise ValueError(f"expected true or false, not {text!r}")
                return yaml.SafeLoader.bool_values[text.lower()]
            case inspect.IntType() | inspect.FloatType():
                return _number(text)
            case inspect.EnumType(cls=choices):
                return choices(_choice(text, [member.value for member in choices]))
            case inspect.LiteralType(values=values):
                return _choice(text, [str(value) for value in values])
        return text.strip()

    def _struct(self, node: yaml.Node, wanted: inspect.StructType, where: Where) -> object:
        fields = {field.name: field for field in wanted.fields}
        entries = self._entries(node, where)

        for key, value in entries.items():
            if key not in fields:
                self._fail(value, (*where, key), f"unknown key; {suggestion(key, fields)}")
            if _is_blank(value) and _null_overrides_default(fields[key]):
                self._fail(value, (*where, key), "a value is missing; write null for none")
        for key, field in fields.items():
            if field.required and key not in entries:
                self._fail(node, (*where, key), "this key is required")

        values = {key: self.read(value, fields[key].type, (*where, key)) for key, value in entries.items()}
        try:
            return msgspec.convert(values, wanted.cls, strict=False)
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at `$.")
            if (key := re.split(r"\W", path)[0]) in entries:
                node, where = entries[key], (*where, key)
            self._fail(node, where, cause[0].lower() + cause[1:])

    def _entries(self, node: yaml.Node, where: Where) -> dict[str, yaml.Node]:
        if node.tag == _TAG + "null":  # A section whose lines are all commented out.
            return {}
        if not isinstance(node, yaml.MappingNode):
            self._fail(node, where, "expected a mapping of `key: value` lines")

        own: dict[str, yaml.Node] = {}
        merged: dict[str, yaml.Node] = {}
        for key, value in node.value:
            self._admit(key, where)
            if not isinstance(key, yaml.ScalarNode):
                self._fail(key, where, "a key must be plain text")
            if key.tag == _TAG + "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(source, (*where, "<<")) | merged
            elif key.value in own:
                self._fail(key, (*where, key.value), "this key is given twice")
            else:
                own[key.value] = value
        return merged | own

    def _items(self, node: yaml.Node, where: Where) -> list[yaml.Node]:
        if node.tag == _TAG + "null":
            return []
        if not isinstance(node, yaml.SequenceNode):
            self._fail(node, where, "expected a list; start each entry with `- `")
        return list(node.value)

    def _admit(self, node: yaml.Node, where: Where) -> None:
        self._values += 1
        if len(where) > MAX_DEPTH:
            self._fail(node, where[:3], f"nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            self._fail(node, where[:3], f"more than {MAX_VALUES:,} values once aliases are expanded")
        if isinstance(node, yaml.ScalarNode) and _NOT_TEXT.search(node.value):
            self._fail(node, where, "holds an escaped NUL or surrogate; type the character itself")

    def _fail(self, node: yaml.Node, where: Where, cause: str) -> NoReturn:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in where).lstrip(".")
        place = f"{self._name}, line {node.start_mark.line + 1}"
        raise UserError(f"{place}: {path}: {cause}" if path else f"{place}: {cause}") from None


def _is_blank(node: yaml.Node) -> bool:
    return node.tag == _TAG + "null" and not node.value


def _null_overrides_default(field: inspect.Field) -> bool:
    """As with a cap on spending, which a forgotten number must not lift."""
    return isinstance(field.type, inspect.UnionType) and field.default is not None


def _json_value(node: yaml.ScalarNode) -> object:
    if node.tag.removeprefix(_TAG) not in ("null", "bool", "int", "float"):
        return node.value

    with contextlib.suppress(ValueError, LookupError):
        value = yaml.constructor.SafeConstructor().construct_object(node)
        if not isinstance(value, float) or math.isfinite(value):
            return value
    raise ValueError("not a value that JSON can hold; put it in quotes to send it as text")


def _number(text: str) -> int | float:
    try:
        value = float(text)
    except ValueError:
        raise ValueError(f"expected a number such as 1000000 or 2.5, not {text!r}") from None
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _choice(text: str, choices: list[str]) -> str:
    if text not in choices:
        raise ValueError(f"{text!r} is not allowed; {suggestion(text, choices)}")
    return text
