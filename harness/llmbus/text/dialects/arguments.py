"""Converts a parsed call's arguments to the types in their schema, where no meaning changes."""

import contextlib
from typing import Any

from llmbus.protocol.schemas import Schema, branches, is_free_text, type_of, types_of, values_of
from llmbus.text.dialects.literals import read_literal

ITEM = "item"  # Among elements, each item of an array has this name.


class Unquoted(str):
    """A value that stood between tags, where nothing shows whether it is a string."""

    __slots__ = ()


class Childless(Unquoted):
    """The text of an element. If it is blank, it may also be an empty array or object, or null."""

    __slots__ = ()


class Items(list[Any]):
    """Elements that are all named `ITEM`. A single one may also be the field of an object."""


def listed_keys(schema: Schema) -> dict[str, bool]:
    """Maps each key that a function's schema lists to whether it is required."""
    keys: dict[str, bool] = {}
    for option in _options(schema, schema):
        required = {key for key in _listed(option, "required") if isinstance(key, str)}
        keys |= {key: key in required for key in _properties(option)}
    return keys


def takes_any_text(schema: Schema, key: str) -> bool:
    """Returns whether the argument `key` may be a string that is not one of a list."""
    options = _options(_of_key(_options(schema, schema), key), schema)
    return any(not values_of(each) and types_of(each) in ([], ["string"]) for each in options)


def typed(value: Any, schema: Any, root: Schema) -> Any:
    """Returns `value` converted to fit `schema`, whose references are looked up in `root`."""
    options = _options(schema, root)
    kinds = list(map(types_of, options))
    wanted = set().union(*kinds) if all(kinds) else set()  # The set is empty if any type will do.
    if isinstance(value, Childless) and not value.strip() and wanted and "string" not in wanted:
        empties: list[Any] = [[], {}, None]
        value = next((each for each in empties if type_of(each) in wanted), str(value))
    elif (
        isinstance(value, Items) and len(value) == 1 and wanted & {"array", "object"} == {"object"}
    ):
        value = {ITEM: value[0]}
    elif isinstance(value, Unquoted):
        value = _from_unquoted(str(value), options, wanted)
    elif isinstance(value, str) and wanted and "string" not in wanted:
        with contextlib.suppress(ValueError):
            value = read if _fits(read := read_literal(value), wanted) else value

    if isinstance(value, dict):
        return {key: typed(item, _of_key(options, key), root) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, _of_item(options, place), root) for place, item in enumerate(value)]
    if type_of(value) == "integer" and "string" in wanted and not _fits(value, wanted):
        return str(value)  # A postal code is an example.
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and "integer" in wanted and "number" not in wanted else value


def _options(schema: Any, root: Schema) -> list[Schema]:
    """Returns the branches of `schema`, with `allOf` merged and `oneOf` split too."""
    options = []
    for branch in branches(schema, root):
        whole = _with_parts(branch, root)
        choices = _listed(whole, "oneOf")
        for one in branches({"anyOf": choices}, root) if choices else [{}]:
            options.append({k: v for k, v in (whole | one).items() if k != "oneOf"})
    return options


def _with_parts(schema: Schema, root: Schema) -> Schema:
    """Returns `schema` merged with those parts of its `allOf` that have only one branch."""
    if "allOf" not in schema:
        return schema
    parts = (branches(part, root) for part in _listed(schema, "allOf"))
    merged: Schema = {}
    for part in [*(found[0] for found in parts if len(found) == 1), schema]:
        merged |= part | {"properties": _properties(merged) | _properties(part)}
    return merged


def _of_key(options: list[Schema], key: str) -> Schema:
    """Returns the schema of an object's value at `key`."""
    found = [_properties(option)[key] for option in options if key in _properties(option)]
    others = (o.get("additionalProperties") for o in options if "patternProperties" not in o)
    return {"anyOf": found or [other for other in others if isinstance(other, dict)]}


def _of_item(options: list[Schema], place: int) -> Schema:
    """Returns the schema of an array's item at index `place`."""
    found = []
    for option in options:
        if place < len(prefix := _listed(option, "prefixItems")):
            found.append(prefix[place])
        elif "items" in option:
            found.append(option["items"])
    return {"anyOf": found}


def _properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def _from_unquoted(text: str, options: list[Schema], wanted: set[str]) -> Any:
    """Returns the value that `text` spells if the schema allows its type, and else the text."""
    if any(text in values_of(option) for option in options):
        return text
    try:
        value = read_literal(text)
    except ValueError:
        return text
    if isinstance(value, str):  # The quotes may be part of the string.
        return text if not wanted or any(map(is_free_text, options)) else value
    if value is None and text.strip() not in ("null", "None") and "string" in wanted:
        return text  # The model meant the word "none".
    return value if not wanted or _fits(value, wanted) else text


def _fits(value: Any, wanted: set[str]) -> bool:
    kind = type_of(value)
    if kind == "number" and value.is_integer():
        kind = "integer"
    return kind in wanted or (kind == "integer" and "number" in wanted)
