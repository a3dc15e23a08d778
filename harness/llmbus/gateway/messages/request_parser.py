"""Translates a request of Anthropic's Messages API to a worker's request."""

import re
from dataclasses import dataclass
from typing import Any

from llmbus.gateway import request_fields, tools
from llmbus.gateway.bodies import Body, Json, checked, without_none
from llmbus.gateway.content import Content, MessageCollector, content_of, joined, text_of
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.protocol.requests import NO_LIMIT
from llmbus.protocol.values import shorten

# Claude Code opens its system text with this label. It changes, and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


@dataclass(frozen=True)
class MessagesRequest:
    fields: Json
    one_call: bool
    warnings: list[str]


def read_request(body: Body) -> MessagesRequest:
    # This is checked first, since the other fields may hold only a conversation's last turn.
    if body.take("thread", Json):
        raise unsupported("threads are not kept; send all messages, without thread", "thread")
    declared, given = body.take("tools", list[Json], []), body.take("tool_choice", Json, {})
    choice, config = _tool_choice(given), body.take("output_config", Json, {})
    own_tools, warnings = tools.without_hosted(declared, choice)

    conversation = _Conversation(body.take("system", Any), own_tools)
    messages = body.require("messages", list[Json])
    last_user = max((n for n, m in enumerate(messages) if m.get("role") == "user"), default=0)
    for number, message in enumerate(messages):
        config |= checked("output_config", message.get("output_config") or {}, Json)
        if not (message.get("clear_at") == "next_user_message" and number < last_user):
            conversation.add_message(message.get("role"), message.get("content"))

    # Any tool of the client's may be its search, unless it counted on a hosted one.
    can_search = any(not each.get("defer_loading") for each in own_tools) and not any(
        str(each.get("type")).startswith("tool_search") for each in declared
    )
    kept = (f for f in conversation.functions if str(f.get("name")) not in conversation.removed)
    functions = tools.callable_now(kept, conversation.loaded, choice, can_search=can_search)
    format = config.get("format") or body.take("output_format", Json)
    own = {
        "messages": conversation.messages(),
        "max_tokens": body.take("max_tokens", int, NO_LIMIT),
        "stop": body.take("stop_sequences", list[str]) or None,
        "json_schema": request_fields.schema_of(
            "output_config.format", checked("format", format, Json | None)
        ),
        **tools.tool_fields(functions, choice),
    }
    # Anthropic's clients shorten a conversation themselves, once they are told that it is too long.
    defaults = {"truncate": "error"} | _thinking(body.take("thinking", Json, {}), config)
    fields = defaults | request_fields.common_fields(body, own)
    return MessagesRequest(fields, bool(given.get("disable_parallel_tool_use")), warnings)


class _Conversation(MessageCollector):
    """Collects the blocks of the messages, and notes the deferred tools that they load."""

    def __init__(self, system: object, declared: list[Json]) -> None:
        text = _BILLING_HEADER.sub("", text_of("system", system))
        super().__init__([{"role": "system", "content": text}] if text else [])
        self.functions = list(map(_function, declared))
        self.loaded: set[str] = set()
        self.removed: set[str] = set()
        self._by_name = {str(function.get("name")): function for function in self.functions}

    def add_message(self, role: object, content: object) -> None:
        if role == "system" and not content:  # Such a message only changes the effort.
            return
        blocks: list[Any] = content if isinstance(content, list) and content else [content or ""]
        # An agent puts the file that a tool has read beside the tool's result.
        from_tool = any(isinstance(b, dict) and b.get("type") == "tool_result" for b in blocks)
        files: list[Content] = []
        for block in blocks:
            match block:
                case {"type": "thinking", "thinking": str(thought)}:
                    self.add(role, "reasoning_content", thought)
                case {"type": "redacted_thinking"}:
                    pass  # Only the provider that wrote it can read it.
                case {"type": "tool_use"}:
                    self.add_call(block.get("id"), block.get("name"), block.get("input"))
                case {"type": "tool_result"}:
                    self.add_result(block.get("tool_use_id"), self._result(block))
                case _:
                    piece = content_of("messages", self._parts([block]), from_tool=from_tool)
                    if from_tool and not isinstance(piece, str):
                        files.append(piece)
                    else:
                        self.add(role, "content", piece)
        if files:
            result = next(each for each in reversed(self._messages) if each["role"] == "tool")
            result["content"] = joined([result["content"], *files])

    def _result(self, block: Json) -> Content:
        content = content_of("a tool_result", self._parts(block.get("content")), from_tool=True)
        if not block.get("is_error"):
            return content
        return f"Error: {content}" if isinstance(content, str) else joined(["Error:", content])

    def _parts(self, blocks: object) -> object:
        """Returns the blocks as content parts. A document may itself be made of blocks."""
        if not isinstance(blocks, list):
            return blocks
        parts = []
        for block in blocks:
            match block:
                case {"type": "document", "source": {"content": list(inner)}}:
                    parts += inner
                case _:
                    parts.append(self._as_part(block))
        return parts

    def _as_part(self, block: object) -> object:
        """Returns the text of a block that is text in all but its type, or else the block."""
        match block:
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"type": "tool_reference", "name": str(name)},
            }:
                return self._load(name)
            case {"type": "tool_addition", "tool": {"definition": dict(declared)}}:
                function = _function(declared) | {"defer_loading": True}
                self.functions.append(function)
                self._by_name[name := str(function.get("name"))] = function
                return self._load(name)
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                self.removed.add(name)
                return f"The function {name} can no longer be called."
            case {
                "type": "document",
                "source": {"type": "text", "data": str(text)} | {"content": str(text)},
            }:
                return text
            case {"type": "search_result", "title": str(title), "source": str(source), **rest}:
                text = text_of("a search_result", rest.get("content"))
                return f"{title} ({source})\n{text}"
        return block

    def _load(self, name: str) -> str:
        """Describes a tool only once, so that a small request cannot stand for a huge one."""
        if name not in self._by_name:
            return f"The function {shorten(name)} is not available."
        self.removed.discard(name)
        if name in self.loaded:
            return f"The function {name} can be called, as described above."
        self.loaded.add(name)
        return tools.describe_loaded(self._by_name[name])


def _function(declared: Json) -> Json:
    # Here "custom" is the type of an ordinary function.
    kind = None if declared.get("type") == "custom" else declared.get("type")
    return tools.function_of(
        declared | {"type": kind, "eager_input_streaming": None}, "input_schema"
    )


def _tool_choice(choice: Json) -> object:
    match choice.get("type"):
        case None | "auto" | "none" as kind:
            return kind
        case "any":
            return "required"
        case "tool":
            return {"name": choice.get("name")}
    raise bad_request("the type of tool_choice must be auto, any, tool or none", "tool_choice")


def _thinking(thinking: Json, config: Json) -> Json:
    """Returns the worker's fields for `thinking`.

    Reasoning is off unless it is asked for, because callers take the first block for the text.
    """
    if thinking.get("type", "disabled") == "disabled":
        return {"reasoning_effort": "none"}
    effort, budget = config.get("effort") or "medium", thinking.get("budget_tokens")
    return without_none({"reasoning_effort": effort, "reasoning_budget": budget})
