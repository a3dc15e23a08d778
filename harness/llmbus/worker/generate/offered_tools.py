"""Which tools a request offers the model, and which calls must fit their schemas."""

from collections.abc import Mapping
from dataclasses import dataclass

from llmbus.protocol import Request, RequestError
from llmbus.protocol.requests import Function, Tool
from llmbus.text.compat.moss import MOSS
from llmbus.text.dialects.dialect import Dialect
from llmbus.tools.plugins import Plugin


@dataclass(frozen=True)
class OfferedTools:
    functions: dict[str, Function]
    callers: frozenset[str]  # the others are the worker's plugins
    forced: list[Function]  # the first turn must call one of these


def offered_tools(
    request: Request, plugins: Mapping[str, Plugin], dialect: Dialect
) -> OfferedTools:
    if request.tool_choice == "none" or request.prompt is not None:
        callers, functions = {}, {}
    else:
        functions = callers = {tool.function.name: tool.function for tool in request.tools or ()}
        if callers and dialect is MOSS:
            raise RequestError("unsupported", "the MOSS format knows only its three built-in tools")
        if not (request.has_fixed_form or request.is_scoring or request.num_beams > 1):
            functions = {name: plugin.function for name, plugin in plugins.items()} | callers
    return OfferedTools(
        functions, frozenset(callers), _forced(request, functions, callers, dialect)
    )


def _forced(
    request: Request, functions: dict[str, Function], callers: dict[str, Function], dialect: Dialect
) -> list[Function]:
    choice = request.tool_choice
    if choice in (None, "auto", "none"):
        return []
    if dialect is MOSS:
        raise RequestError("unsupported", "tool_choice cannot force a call in the MOSS format")
    if choice == "required" and functions:
        return list((callers or functions).values())
    name = choice.function.name if isinstance(choice, Tool) else choice
    if name not in functions:
        known = ", ".join(functions) or "none are given"
        raise RequestError("bad_request", f'tool_choice "{name}" needs one of the tools: {known}')
    return [functions[name]]
