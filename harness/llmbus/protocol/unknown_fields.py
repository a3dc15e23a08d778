"""Names the fields that a request has and a worker ignores."""

import difflib
from collections.abc import Collection, Iterator
from typing import Any

from msgspec import Struct

from llmbus.protocol.requests import ContentPart, Function, FunctionCall, Message, Tool, ToolCall
from llmbus.protocol.values import shorten

# What each field holds, by the object that it is in.
_HOLDS: dict[tuple[type[Struct] | None, str], type[Struct]] = {
    (None, "messages"): Message,
    (None, "tools"): Tool,
    (None, "tool_choice"): Tool,
    (Message, "content"): ContentPart,
    (Message, "tool_calls"): ToolCall,
    (Tool, "function"): Function,
    (ToolCall, "function"): FunctionCall,
}
# Clients send these back as they got them, and they say nothing to a model.
_HARMLESS = ("index", "annotations", "cache_control", "parsed", "parsed_arguments")


def unknown_field(key: str, known: Collection[str], path: str = "") -> str:
    nearest = difflib.get_close_matches(shorten(key).lower(), known, n=1)
    hint = f'; did you mean "{nearest[0]}"?' if nearest else ""
    return f'unknown field "{path}{shorten(key)}" was ignored{hint}'


def inside(
    name: str, value: Any, owner: type[Struct] | None = None, path: str = ""
) -> Iterator[str]:
    """The warnings for one field's value."""
    if not (kind := _HOLDS.get((owner, name))):
        return
    items = enumerate(value) if isinstance(value, list) else [(None, value)]
    for number, item in items:
        where = f"{path}{name}." if number is None else f"{path}{name}[{number}]."
        for key, inner in item.items() if isinstance(item, dict) else ():
            if key in kind.__struct_fields__:
                yield from inside(key, inner, kind, where)
            elif inner is not None and key not in _HARMLESS:
                yield unknown_field(key, kind.__struct_fields__, where)
