"""Checks a request's field or a flag against its annotated type, and words what was expected."""

import json
from typing import Any

import msgspec
from msgspec import inspect


def check(name: str, value: object, annotation: Any) -> Any:
    """Returns `value` as the type `annotation`, reading "2" as 2. Raises ValueError."""
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        if path:
            raise ValueError(f"{name}{path.rstrip('`')}: {shorten(problem, 200)}") from None
        expected = _describe(inspect.type_info(annotation))
        got = shorten(json.dumps(value, ensure_ascii=False))
        raise ValueError(f"{name} must be {expected}, got {got}") from None


def deeper_than(value: dict[str, Any], limit: int) -> bool:
    """Returns whether the lists and objects in `value` are nested more than `limit` deep."""
    level: list[Any] = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def on_one_line(data: bytes) -> bytes:
    """Escapes the characters that JSON may hold raw, and at which some readers end a line."""
    for raw in "" if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(raw.encode(), b"\\u%04x" % ord(raw))
    return data


def collapse_spaces(text: str) -> str:
    """Returns `text` on one line, with single spaces."""
    return " ".join(text.split())


def shorten(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType(types=options):
            present = [option for option in options if not isinstance(option, inspect.NoneType)]
            return " or ".join(map(_describe, present))
        case inspect.IntType() | inspect.FloatType():
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            low = f" above {kind.gt:,g}" if kind.gt is not None else ""
            low = f" from {kind.ge:,}" if kind.ge is not None else low
            return noun + low + (f" up to {kind.le:,}" if kind.le is not None else "")
        case inspect.StrType():
            return "a string" + _length(kind.min_length, kind.max_length, "characters")
        case inspect.ListType():
            return "a list" + _length(kind.min_length, kind.max_length, "items")
        case inspect.DictType():
            return "an object" + _length(kind.min_length, kind.max_length, "entries")
        case inspect.LiteralType(values=values):
            return "one of " + ", ".join(map(json.dumps, values))
        case inspect.BoolType():
            return "true or false"
        case inspect.StructType(fields=fields):
            return "an object with " + " and ".join(f.name for f in fields if f.required)
    return "of another type"


def _length(least: int | None, most: int | None, unit: str) -> str:
    return "" if most is None else f" of {least or 0} to {most:,} {unit}"
