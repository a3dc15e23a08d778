"""Maps the Responses API's kinds of tools and calls to a worker's functions, and back.

A model knows only functions with JSON arguments. So a namespace becomes a prefix of its tools'
names, a custom tool becomes a function of one string, and the client's tool search is a function.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from llmbus.gateway import tools
from llmbus.gateway.bodies import Json, checked, without_none
from llmbus.gateway.errors import bad_request
from llmbus.protocol.requests import Name
from llmbus.protocol.values import shorten

SEARCH = "tool_search"
_INPUT = "input"  # This is the one parameter of a custom tool.


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs, as the client knows it. `function` is what the model is told."""

    kind: str  # This is "function", "custom" or SEARCH.
    name: str
    namespace: str | None
    function: Json

    def call_item(self, call_id: object, arguments: str) -> Json:
        """Returns the fields of the item for a call, whose `arguments` are empty at first."""
        named = without_none({"call_id": call_id, "name": self.name, "namespace": self.namespace})
        if self.kind == "custom":
            return named | {"type": "custom_tool_call", "input": _input_in(arguments)}
        if self.kind == SEARCH:
            searched = {"execution": "client", "arguments": json.loads(arguments or "{}")}
            return {"type": "tool_search_call", "call_id": call_id, **searched}
        return named | {"type": "function_call", "arguments": arguments}


class ClientTools:
    """The tools of one response, by the names that the model knows them by."""

    def __init__(self, declared: Iterable[Json]) -> None:
        self.by_name: dict[str, ClientTool] = {}
        for tool in _flatten(declared):
            name = str(tool.function.get("name"))
            if self.by_name.get(name, tool).namespace != tool.namespace:
                raise bad_request(f"two tools are both {shorten(name)}; rename one", "tools")
            self.by_name[name] = tool

    @classmethod
    def of_response(cls, head: Json) -> "ClientTools":
        own, _ = tools.without_hosted([*head["tools"], *head.get("loaded_tools", ())], None)
        return cls(own)

    def get(self, name: str) -> ClientTool:
        """Returns a tool. One that only an earlier turn had is taken for a function."""
        return self.by_name.get(name) or ClientTool("function", name, None, {})

    def functions(self) -> list[Json]:
        return [tool.function for tool in self.by_name.values()]


def name_and_arguments(call: Json) -> tuple[object, object]:
    """Returns the function and the arguments that stand for a call's item of any kind."""
    if call["type"] == "tool_search_call":
        return SEARCH, call.get("arguments")
    is_custom = call["type"] == "custom_tool_call"
    arguments = {_INPUT: call.get("input")} if is_custom else call.get("arguments")
    return _full_name(call.get("namespace"), call.get("name")), arguments


def as_function_choice(choice: Any) -> Any:
    """Returns a `tool_choice` in which every tool of the client's is named as a function."""
    match choice:
        case {"type": "allowed_tools", "tools": list(allowed)}:
            return choice | {"tools": list(map(as_function_choice, allowed))}
        case {"type": "function" | "custom", "name": name}:
            return {"type": "function", "name": _full_name(choice.get("namespace"), name)}
    return choice


def _flatten(declared: Iterable[Json]) -> Iterator[ClientTool]:
    for entry in declared:
        if entry.get("type") != "namespace":
            yield _client_tool(entry, None)
            continue
        namespace = checked("a namespace's name", entry.get("name"), Name)
        inherited = without_none({"defer_loading": entry.get("defer_loading")})
        for number, member in enumerate(checked("tools", entry.get("tools"), list[Json])):
            # A namespace's description may be long, so only its first tool repeats it.
            about = [None if number else entry.get("description"), member.get("description")]
            described = {"description": "\n".join(map(str, filter(None, about))) or None}
            yield _client_tool(member | inherited | described, namespace)


def _client_tool(declared: Json, namespace: str | None) -> ClientTool:
    kind = declared.get("type") or "function"
    if kind == "custom":
        text = {"type": "string", "description": _describe_input(declared.get("format"))}
        schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
        declared = declared | {"type": "function", "format": None, "parameters": schema}
    elif kind == SEARCH:
        declared = declared | {"type": "function", "execution": None, "name": SEARCH}
    function = tools.function_of(declared)
    name = function.get("name")
    return ClientTool(kind, str(name), namespace, function | {"name": _full_name(namespace, name)})


def _full_name(namespace: object, name: object) -> object:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


def _describe_input(format: object) -> str:
    match format:
        case {"type": "grammar", "syntax": syntax, "definition": definition}:
            return f"The tool's whole input, as text that fits this {syntax} grammar:\n{definition}"
    return "The tool's whole input, as text."


def _input_in(arguments: str) -> str:
    """Returns the text for a custom tool, which the model may have given under another key."""
    values = list(json.loads(arguments or '{"": ""}').values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
