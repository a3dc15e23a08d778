"""Gives arguments the types that their schema asks for, where that changes no meaning."""

import contextlib
from typing import Any

from llmbus.protocol.schemas import Schema, branches, is_free_text, type_of, types_of
from llmbus.text.dialects.literals import read_literal


class Unquoted(str):
    """A value that stood between tags, where nothing shows whether it is a string."""

    __slots__ = ()


def typed(value: Any, schema: Any, root: Schema) -> Any:
    options = [
        option
        for each in branches(schema, root)
        for option in (branches({"anyOf": each["oneOf"]}, root) if "oneOf" in each else [each])
    ]
    wanted = {name for option in options for name in types_of(option)}
    if isinstance(value, Unquoted):
        value = _from_unquoted(str(value), options, wanted)
    elif isinstance(value, str) and wanted and "string" not in wanted:
        with contextlib.suppress(ValueError):
            value = read if _fits(read := read_literal(value), wanted) else value

    if isinstance(value, dict):
        shapes = [o["properties"] for o in options if isinstance(o.get("properties"), dict)]
        return {
            key: typed(item, {"anyOf": [shape[key] for shape in shapes if key in shape]}, root)
            for key, item in value.items()
        }
    if isinstance(value, list):
        items = {"anyOf": [option["items"] for option in options if "items" in option]}
        return [typed(item, items, root) for item in value]
    if type_of(value) == "integer" and "string" in wanted and not _fits(value, wanted):
        return str(value)  # a postal code
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "integer" in wanted and "number" not in wanted else value


def _from_unquoted(text: str, options: list[Schema], wanted: set[str]) -> Any:
    try:
        value = read_literal(text)
    except ValueError:
        return text
    if isinstance(value, str):  # the quotes may belong to it
        return text if not wanted or any(map(is_free_text, options)) else value
    if value is None and text.strip() not in ("null", "None") and "string" in wanted:
        return text  # the word "none"
    return value if not wanted or _fits(value, wanted) else text


def _fits(value: Any, wanted: set[str]) -> bool:
    kind = type_of(value)
    if kind == "number" and value.is_integer():
        kind = "integer"
    return kind in wanted or (kind == "integer" and "number" in wanted)
