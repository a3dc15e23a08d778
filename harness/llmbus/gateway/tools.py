"""Translates the tools of a request, in any of the HTTP APIs, to a worker's functions.

A hosted tool would run on its provider's servers, so it is left out. A deferred tool is described
where the conversation loads it, so that the start of the prompt stays the same, and cached.
"""

import json
import re
from collections.abc import Collection, Iterable

from llmbus.gateway.bodies import Json, checked, without_none
from llmbus.gateway.errors import ApiError, unsupported
from llmbus.protocol.values import shorten

# These are types of OpenAI's and Anthropic's tools, to which a version or a date may be added.
_HOSTED = re.compile(
    r"(web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|mcp"
    r"|tool_search|programmatic_tool_calling|clock|advisor)(_\w+)?"
)


def function_of(declared: Json, parameters: str = "parameters") -> Json:
    """Returns a declared function in a worker's form, given the key that holds its schema."""
    if (declared.get("type") or "function") != "function":
        raise _refusal(declared)
    own = checked("tools", declared.get("function", declared), Json)
    # Unknown fields go along, so that the worker warns of them.
    fields = {name: value for name, value in own.items() if name not in ("type", parameters)}
    return without_none({"parameters": own.get(parameters)} | fields)


def without_hosted(declared: list[Json], choice: object) -> tuple[list[Json], list[str]]:
    """Returns the caller's own tools, and a warning for each hosted one.

    Agents offer a web search on every request, and work without it. It is refused only if
    `choice`, which is in OpenAI's form, leaves the model nothing else to do.
    """
    own, warnings = [], []
    for tool in declared:
        if not _is_hosted(tool):
            own.append(tool)
        elif isinstance(choice, dict) and choice.get("name", ...) == tool.get("name"):
            raise _refusal(tool)
        else:
            warnings.append(f"the hosted tool {shorten(tool['type'])} was left out")
    if warnings and not own and choice == "required":
        raise _refusal(declared[0])
    return own, list(dict.fromkeys(warnings))


def callable_now(
    functions: Iterable[Json], loaded: Collection[str], choice: object, *, can_search: bool
) -> list[Json]:
    """Returns the functions without the deferred ones that the conversation has not `loaded`.

    One that the model has no way to search for, or that `choice` names, is listed like any other.
    """
    chosen = choice.get("name") if isinstance(choice, dict) else None
    found = []
    for function in functions:
        name = str(function.get("name"))
        if not (function.get("defer_loading") and can_search and name != chosen):
            found.append({key: value for key, value in function.items() if key != "defer_loading"})
        elif name in loaded:
            found.append(function)
    return found


def describe_loaded(function: Json) -> str:
    """Returns the text that tells the model of a function, where the conversation loads it."""
    shown = {key: function[key] for key in ("name", "description", "parameters") if key in function}
    return f"This function can now be called: {json.dumps(shown, ensure_ascii=False)}"


def tool_fields(functions: Iterable[Json], choice: object) -> Json:
    """Returns `tools` and `tool_choice`, from a choice in the form of either OpenAI API."""
    functions = list(functions)
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(allowed), **rest}} | {
            "type": "allowed_tools",
            "tools": list(allowed),
            **rest,
        }:
            listed = checked("tool_choice", allowed, list[Json])
            names = {_name_of(each) for each in listed if not _is_hosted(each)}
            functions = [each for each in functions if str(each.get("name")) in names]
            choice = rest.get("mode")
        case dict():
            choice = {"type": "function", "function": {"name": _name_of(choice)}}
    tools = [{"type": "function", "function": function} for function in functions]
    return {"tools": tools or None, "tool_choice": choice}


def _is_hosted(declared: Json) -> bool:
    kind = declared.get("type")
    is_clients = declared.get("execution") == "client"
    return isinstance(kind, str) and bool(_HOSTED.fullmatch(kind)) and not is_clients


def _refusal(declared: Json) -> ApiError:
    cure = "declare a function and run it yourself, or give the worker --with-plugins"
    kind = shorten(str(declared.get("type")))
    return unsupported(f"the tool {kind} is not supported; {cure}", "tools")


def _name_of(named: Json) -> str:
    return str(function_of(named).get("name"))
