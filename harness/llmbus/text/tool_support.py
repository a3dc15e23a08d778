"""Finds out what a chat template keeps of tools and of their results, for `tool_prompts.py`.

A template may leave something out in silence, so it is given placeholders to render.
"""

import hashlib
import json
import re
from functools import cached_property
from typing import Any

from llmbus.cpu_pools import check_deadline
from llmbus.text.dialects.dialect import Call
from llmbus.text.dialects.learning import NAMES, TOOLS, call_message
from llmbus.text.formats import JinjaFormat, Tools
from llmbus.text.markup import ANSWER, placeholder, shared_start

ASKED = {"role": "user", "content": "Hi"}
_PARAMETER = re.compile(placeholder(r"p\d+"))
_REMEMBERED_TOOLS = 4096
_DECLARATION_CHARACTERS = 12


class ToolSupport:
    """What one template does with tools. Any thread may ask."""

    def __init__(self, template: JinjaFormat) -> None:
        self._template = template
        self._shown: dict[bytes, bool] = {}  # An agent sends the same tools on every turn.

    @cached_property
    def marks_results(self) -> bool:
        """Returns whether the model can tell a tool's result from a user's words."""
        made = call_message([Call(NAMES[0], {})], ["call00000"]) | {"content": "Wait."}
        result = {"content": ANSWER, "name": NAMES[0], "tool_call_id": "call00000"}
        as_tool, as_user = (
            self._template.sample([ASKED, made, result | {"role": role}], TOOLS, prompt=True)
            for role in ("tool", "user")
        )
        return not as_tool or as_tool != as_user

    def lists_beside(self, system: str | None) -> bool:
        """Returns whether the template lists tools beside this system text, which may steer it."""
        opening = [{"role": "system", "content": system}] if system else []
        rendered = self._template.sample([*opening, ASKED], TOOLS, prompt=True)
        return not rendered or NAMES[0] in rendered  # One that refuses system text gets none.

    def declaration_of(self, name: str) -> str:
        """Returns a tool's name with the markup around it in the template's list of tools."""
        before, after = self._around_names
        return before + name + after

    def shows_parameters(self, tool: dict[str, Any]) -> bool:
        """Returns whether the template writes the name of each parameter, at any depth."""
        key = hashlib.blake2b(json.dumps(tool).encode(), digest_size=16).digest()
        if (shown := self._shown.get(key)) is None:
            if len(self._shown) >= _REMEMBERED_TOOLS:
                self._shown.clear()
            shown = self._shown[key] = self._renders_all(tool)
        return shown

    def _renders_all(self, tool: dict[str, Any]) -> bool:
        """Renders the tool with placeholders for its parameters' names, and then as it is.

        The first shows a part of the schema that the template passes over. The second is shorter
        if the template passes over a name, which it may take for a keyword of JSON Schema.
        """
        names: dict[str, str] = {}
        disguised = self._listed([_renamed(tool, names)])
        originals = {stand_in: name for name, stand_in in names.items()}
        undisguised = _PARAMETER.sub(lambda found: originals.get(found[0], found[0]), disguised)
        is_whole = originals.keys() <= set(_PARAMETER.findall(disguised))
        return not names or (is_whole and len(self._listed([tool])) >= len(undisguised))

    @cached_property
    def _around_names(self) -> tuple[str, str]:
        """Returns the text that stands before each tool's name, and the text behind it."""
        # A description may stand before the name, so the two end differently.
        tools = [
            tool | {"function": tool["function"] | {"description": about}}
            for tool, about in zip(TOOLS, ("One", "Two"), strict=True)
        ]
        first, second = (self._listed(tools).partition(name) for name in NAMES)
        before = shared_start(first[0][::-1], second[0][::-1])[:_DECLARATION_CHARACTERS]
        return before[::-1], first[2][:1]

    def _listed(self, tools: Tools) -> str:
        check_deadline()
        return self._template.sample([ASKED], tools, prompt=True)


def _renamed(value: Any, names: dict[str, str]) -> Any:
    """Returns a schema whose properties have placeholders for names, which go into `names`."""
    check_deadline()
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    properties = value.get("properties")
    if not isinstance(properties, dict):
        return {key: _renamed(item, names) for key, item in value.items()}
    for name in properties:
        names.setdefault(name, placeholder(f"p{len(names)}"))
    renamed = {key: _renamed(item, names) for key, item in value.items() if key != "properties"}
    renamed["properties"] = {names[key]: _renamed(item, names) for key, item in properties.items()}
    if isinstance(required := value.get("required"), list):
        renamed["required"] = [names.get(str(name), name) for name in required]
    return renamed
