"""Tells a model which tools there are, and what they returned."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from llmbus.protocol import RequestError
from llmbus.protocol.requests import ToolOutcome
from llmbus.text.codec import Codec, any_of
from llmbus.text.dialects import MOSS_TOOLS, Call, Dialect
from llmbus.text.formats import ChatFormat, Messages, Tools

NO_SUCH_TOOL = "there is no such tool"
_INSTRUCTIONS = """\
You can call these functions:
<tools>{tools}</tools>

When a function helps to answer, reply with the calls alone, in exactly this form:
<tool_call>[
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
]</tool_call>
You will then be given the results. When no function is needed, just answer."""
# Without this, a model that was not trained on results repeats its call.
GO_ON = "\nNow answer in plain words, using the result. Call a function only if more is needed."
_NEVER_ENABLED = ("Text-to-image", "Image edition", "Text-to-speech")
_NUMBER = re.compile(r"\d+(\.\d+)?(e[-+]?\d{1,3})?")
_STAND_IN = "\ue000call\ue001"


class ToolPrompts:
    def __init__(self, chat_format: ChatFormat, dialect: Dialect, codec: Codec) -> None:
        self._format = chat_format
        self._dialect = dialect
        self._codec = codec

    def advertise(self, system: str | None, tools: Tools) -> tuple[str | None, Tools]:
        """The system text, and the tools for a template that presents them itself."""
        if self._dialect.name == "moss":
            return _moss_system(system, tools or []), None
        if not tools or self._format.knows_tools:
            return system, tools or None
        return "\n\n".join(filter(None, [system, _describe(tools)])), None

    def introduce(self, history: str, tools: Tools) -> str:
        """What to put before the user's text, if the conversation has yet to name these tools."""
        names = [f'"{tool["function"]["name"]}"' for tool in tools or ()]
        if not tools or self._dialect.name == "moss" or all(name in history for name in names):
            return ""
        return _describe(tools) + "\n\n"

    def spell_out(self, messages: Messages) -> Messages:
        """For a template that ignores tools, writes earlier calls and results as plain turns."""
        if self._format.knows_tools:
            return messages
        plain: Messages = []
        for previous, message in zip([None, *messages], messages, strict=False):
            role, content = message["role"], message["content"]
            if calls := message.get("tool_calls"):
                written = json.dumps([call["function"] for call in calls], ensure_ascii=False)
                content += f"<tool_call>{written}</tool_call>"
            if role == "tool":
                role, content = "user", _response(content) + GO_ON
                if previous and previous["role"] == "tool":
                    content = plain.pop()["content"].removesuffix(GO_ON) + "\n" + content
            plain.append({"role": role, "content": content})
        return plain

    def results(self, calls: Sequence[Call], outcomes: Sequence[ToolOutcome], round_: int) -> str:
        """What goes between the model's calls and its next words."""
        if self._dialect.name == "moss":
            lines = "".join(map(self._moss_result, calls, outcomes))
            return "\n<|Results|>:" + (f"\n{lines}" if calls else " None") + "<eor>\n"
        results = [self._codec.escape(outcome.text) for outcome in outcomes]
        if self._format.knows_tools:
            return self._results_by_template(calls, results)
        asked = {"role": "user", "content": ""}
        answered = {"role": "assistant", "content": _STAND_IN}
        closed = self._format.render([asked, answered, asked]).partition(_STAND_IN)[2]
        closing = closed.removesuffix(self._format.user_turn("", 2))
        return closing + self._format.user_turn("\n".join(map(_response, results)) + GO_ON, round_)

    def _moss_result(self, call: Call, outcome: ToolOutcome) -> str:
        if not call.spelling:  # it could not be read
            result = outcome.text
        elif outcome.error is not None:
            result = " None" if outcome.error.startswith(NO_SUCH_TOOL) else " No result."
        elif call.name == "calculate":
            result = " " + _NUMBER.sub(lambda number: f"{Decimal(number[0]):.2f}", outcome.text)
        elif isinstance(outcome.value, list):
            hits = (f"\n<|{number}|>: '{hit}'" for number, hit in enumerate(outcome.value, 1))
            result = "".join(hits) or " No result."
        else:
            result = "\n" + outcome.text
        return self._codec.escape(f"{call.spelling} =>{result}" if call.spelling else result) + "\n"

    def _results_by_template(self, calls: Sequence[Call], results: Sequence[str]) -> str:
        # One stand-in call, since some templates take no more; its results are what follows it.
        function = {"name": "call", "arguments": {"argument": _STAND_IN}}
        call = {"id": "call00000", "type": "function", "function": function}
        messages: Messages = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        for index, (made, result) in enumerate(zip(calls, results, strict=True)):
            name, call_id = self._codec.escape(made.name), f"call{index:05}"
            messages.append(
                {"role": "tool", "name": name, "tool_call_id": call_id, "content": result}
            )
        rendered = self._format.render(messages)
        after_call = re.split(f"{_STAND_IN}|\\\\ue000call\\\\ue001", rendered, maxsplit=1)[-1]
        tokenizer = self._codec.tokenizer
        ends = [*self._format.stop_words, *(tokenizer.decode([i]) for i in tokenizer.eos_ids)]
        if not (end := re.search(any_of(ends), after_call)):
            raise RequestError("unsupported", "the chat template has no place for tool results")
        return after_call[end.start() :]


def _describe(tools: list[dict[str, Any]]) -> str:
    return _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))


def _response(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


def _moss_system(system: str | None, tools: list[dict[str, Any]]) -> str | None:
    """Rewrites the capability lines so that they list exactly the tools that are on."""
    enabled = {tool["function"]["name"] for tool in tools}
    lines = {"Inner thoughts": "enabled." if enabled else "disabled."}
    for name, (label, command, argument) in MOSS_TOOLS.items():
        lines[label] = f"enabled. API: {command}({argument})" if name in enabled else "disabled."
    lines |= dict.fromkeys(_NEVER_ENABLED, "disabled.")
    prose, listed = re.subn(rf"(?m)^- ({any_of(lines)}): .*\n?", "", system or "")
    if not (listed or enabled):
        return system
    capabilities = [f"- {label}: {state}" for label, state in lines.items()]
    return "\n".join(filter(None, [prose.rstrip("\n"), *capabilities]))
