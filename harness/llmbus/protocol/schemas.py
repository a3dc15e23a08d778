"""Takes a JSON Schema apart, for the client and for reading the arguments of tool calls."""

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
_MOST_BRANCHES = 64


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "string")


def types_of(branch: Schema) -> list[str]:
    """None, if it allows any."""
    if isinstance(branch.get("type"), str):
        return [branch["type"]]
    return list(map(type_of, values_of(branch)))


def values_of(branch: Schema) -> list[Any]:
    """Those that it lists, if any."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def is_free_text(branch: Schema) -> bool:
    checks = branch.keys() - ANNOTATIONS - {"type", "minLength", "maxLength"}
    return not checks and branch.get("type", "string") == "string"


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that it allows, with references followed, as far as that is exact."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):  # references may go in circles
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
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def closed(schema: Schema) -> Schema:
    """An object that lists its fields allows no others, unless it says so."""
    return rewritten(
        schema,
        lambda part: {"additionalProperties": False} | part if "properties" in part else part,
    )


def rewritten(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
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
