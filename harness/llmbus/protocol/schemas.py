"""Inspects and rewrites JSON Schemas, for the client, the grammars and the tool call parser.

A branch is one alternative of a schema, with its `$ref`, `anyOf` and list of types resolved.
"""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$defs", "definitions", "$schema", "$comment", "discriminator"}
)
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INSIDE = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_MAX_BRANCHES = 64


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "string")


def types_of(branch: Schema) -> list[str]:
    """Returns the JSON types that a branch allows. The list is empty if it allows any."""
    if isinstance(branch.get("type"), str):
        return [branch["type"]]
    return list(map(type_of, values_of(branch)))


def values_of(branch: Schema) -> list[Any]:
    """Returns the values in a branch's `const` or `enum`, if it has one."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def is_free_text(branch: Schema) -> bool:
    """Returns whether a branch allows any string, apart from limits on its length."""
    checks = branch.keys() - ANNOTATIONS - {"type", "minLength", "maxLength"}
    return not checks and branch.get("type", "string") == "string"


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Returns the alternatives that `schema` allows, as far as it can be split exactly.

    References are looked up in `root`.
    """
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MAX_BRANCHES):  # References may go in circles.
        if not waiting:
            break
        each = waiting.pop(0)
        each = each if isinstance(each, dict) else {}
        if options := _alternatives(each, root):
            waiting += options
        else:
            found.append(each)
    return found + [each for each in waiting if isinstance(each, dict)]


def _alternatives(schema: Schema, root: Schema) -> list[Schema]:
    match schema:
        case {"$ref": str(reference)}:
            keyword, options = "$ref", [_follow(reference, root)]
        case {"anyOf": list(options)}:
            keyword = "anyOf"
        case {"allOf": [only]}:
            keyword, options = "allOf", [only]
        case {"type": list(kinds)} if "enum" not in schema:
            keyword, options = "type", [{"type": kind} for kind in kinds]
        case _:
            return []
    rest = {k: v for k, v in schema.items() if k != keyword and k not in ANNOTATIONS}
    agree = all(
        isinstance(option, dict) and all(option.get(k, v) == v for k, v in rest.items())
        for option in options
    )
    return [rest | option for option in options] if agree else []


def _follow(reference: str, root: Schema) -> Any:
    found: Any = root if reference.startswith("#") else None
    for segment in unquote(reference).split("/")[1:]:
        key = segment.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def closed(schema: Schema) -> Schema:
    """Returns a copy in which objects that list their fields allow no others by default."""
    return rewritten(
        schema,
        lambda part: {"additionalProperties": False} | part if "properties" in part else part,
    )


def rewritten(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Returns a copy of `schema` with `change` applied to every subschema, innermost first."""

    def inside(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inside, value))
        return rewritten(value, change) if isinstance(value, dict) else value

    copy = dict(schema)
    for key, value in schema.items():
        if key in _INSIDE:
            copy[key] = inside(value)
        elif key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: inside(part) for name, part in value.items()}
    return change(copy)
