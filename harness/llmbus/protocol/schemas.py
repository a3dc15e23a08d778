"""JSON Schemas: taking one apart, and adapting those that libraries write."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from llmbus.protocol.errors import RequestError
from llmbus.protocol.values import shorten

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$defs", "definitions", "$schema", "$comment", "discriminator"}
)
# One space after a comma or colon and none elsewhere, so a model cannot spend its reply on them.
JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}
# llguidance recurses once for each rule in a chain, and a full stack kills the process. Unused
# stack takes no memory.
STACK_BYTES = 256 << 20
_FORMATS = (
    *("date-time", "date", "time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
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


def enforceable(schema: Schema, warn: Callable[[str], None]) -> Schema:
    """Without what a grammar cannot express and a validator does not need."""

    def adapt(part: Schema) -> Schema:
        if isinstance(name := part.get("format"), str) and name not in _FORMATS:
            del part["format"]
            if name in _PATTERNS and "pattern" not in part:
                part["pattern"] = _PATTERNS[name]
            else:
                warn(f'the format "{shorten(name)}" is not enforced')
        match part:
            case {"oneOf": list(options), "discriminator": {"propertyName": str(tag)}}:
                # With its tag, which a default makes optional, a value fits one option at most.
                del part["oneOf"]
                tagged = [{"allOf": [option, {"required": [tag]}]} for option in options]
                part["anyOf"] = tagged
        return part

    return _rewritten(schema, adapt)


def cannot_enforce(kind: str, problem: str) -> RequestError:
    """`problem` is in llguidance's words."""
    is_lacking = re.search("(?i)unimplemented|not supported", problem)
    if "oneOf" in problem:  # its own advice names an option that a request does not have
        problem = "the branches of a oneOf may overlap; use anyOf"
    message = f"{kind} cannot be enforced: {shorten(' '.join(problem.split()), 400)}"
    return RequestError("unsupported" if is_lacking else "bad_request", message)


def closed(schema: Schema) -> Schema:
    """An object that lists its fields allows no others, unless it says so."""
    return _rewritten(
        schema,
        lambda part: {"additionalProperties": False} | part if "properties" in part else part,
    )


def _rewritten(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    def inside(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inside, value))
        return _rewritten(value, change) if isinstance(value, dict) else value

    copy = dict(schema)
    for key, value in schema.items():
        if key in _INSIDE:
            copy[key] = inside(value)
        elif key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: inside(part) for name, part in value.items()}
    return change(copy)
