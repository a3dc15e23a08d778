"""Adapts a JSON Schema to what llguidance can enforce, and words the error when it cannot."""

import re
from collections.abc import Callable
from typing import Any

from llmbus.protocol import RequestError
from llmbus.protocol.schemas import Schema, rewritten
from llmbus.protocol.values import shorten

# JSON has one space after a comma or colon and none elsewhere, so that a model cannot spend its
# reply on white space.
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


def enforceable(schema: Schema, warn: Callable[[str], None]) -> Schema:
    """Returns the schema without unknown formats, and with each tagged `oneOf` as an `anyOf`.

    llguidance cannot express those, and a validator does not need them.
    """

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

    return rewritten(schema, adapt)


def cannot_enforce(kind: str, problem: str) -> RequestError:
    """Returns the error for a constraint that llguidance refused with the message `problem`."""
    is_lacking = re.search("(?i)unimplemented|not supported", problem)
    if "oneOf" in problem:  # llguidance's own advice names an option that requests do not have.
        problem = "the branches of a oneOf may overlap; use anyOf"
    message = f"{kind} cannot be enforced: {shorten(' '.join(problem.split()), 400)}"
    return RequestError("unsupported" if is_lacking else "bad_request", message)
