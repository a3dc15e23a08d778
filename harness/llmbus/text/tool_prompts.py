"""Writes the parts of a prompt that tell a model which tools there are and what they returned."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from llmbus.cpu_pools import check_deadline
from llmbus.protocol import RequestError
from llmbus.protocol.requests import ToolOutcome
from llmbus.text.codec import Codec
from llmbus.text.compat import moss
from llmbus.text.dialects import known
from llmbus.text.dialects.dialect import EXAMPLE, Call
from llmbus.text.dialects.finding import ToolCalling
from llmbus.text.dialects.learning import call_message
from llmbus.text.formats import ChatFormat, JinjaFormat, Messages, Tools
from llmbus.text.markup import ANSWER, RESULT_TAGS, any_of, placeholder, shared_start
from llmbus.text.repairs import render_with_repairs
from llmbus.text.tool_support import ASKED, ToolSupport

_INSTRUCTIONS = """\
You can call these functions:
<tools>{tools}</tools>

When a function helps to answer, reply with the calls alone, in exactly this form:
{example}
You will then be given the results. When no function is needed, just answer."""
_EXAMPLE = """\
<tool_call>[
{"name": "function_name", "arguments": {"argument_name": "value"}}
]</tool_call>"""
# Without this, a model that was not trained on results repeats its call.
GO_ON = "\nNow answer in plain words, using the result. Call a function only if more is needed."
_SCHEMA_LABEL = "Its parameters, as a JSON Schema: "
_ARGUMENT, _RESULT = placeholder("argument"), placeholder("result")


class ToolPrompts:
    """Has the chat template write tools, calls and results where it can, and else writes them.

    The prompter uses it for whole conversations, and `completion.py` for each round's results.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        calling: ToolCalling,
        support: ToolSupport | None,
        codec: Codec,
        ends: Sequence[str],
    ) -> None:
        """Only a chat template has `support`. `ends` are the tokens that end a turn."""
        self._support = support
        self._format = chat_format
        self._calling = calling
        self._codec = codec
        self._ends = ends
        self._is_moss = calling.dialect is moss.MOSS
        # The dialects that --tool-dialect names read the form of our description too.
        self._in_own_words = "<tool_call>" in calling.dialect.openers and calling.is_described

    @property
    def example(self) -> str:
        """Returns a sample call in the form that the model is asked to write."""
        return _EXAMPLE if self._in_own_words else self._calling.dialect.write([EXAMPLE])

    def advertise(self, system: str | None, tools: Tools) -> tuple[str | None, Tools]:
        """Returns the system text and the `tools` for the template.

        If the template cannot list the tools, the system text describes them and `tools` is None.
        """
        if self._is_moss:
            return moss.system_text(system, [t["function"]["name"] for t in tools or ()]), None
        if not tools:
            return system, None
        if listed := self._listed(system, tools):
            return system, listed
        return "\n\n".join(filter(None, [system, self._describe(tools)])), None

    def introduce(self, history: str, tools: Tools) -> str:
        """Returns a description of the tools for a new turn, or "" if `history` has them all."""
        names = [tool["function"]["name"] for tool in tools or ()]
        if not tools or self._is_moss or all(self._is_declared(n, history) for n in names):
            return ""
        return self._describe(tools) + "\n\n"

    def render(self, messages: Messages, tools: Tools = None, *, offered: bool = False) -> str:
        """Renders a whole conversation.

        Calls and results that the template cannot take become text.

        `offered` says that the request has tools, even if they are only described in the system
        text.
        """
        if not isinstance(self._format, JinjaFormat):
            return self._format.render(self._spell_out(messages))
        if self._calling.is_described and (offered or not self._format.knows_tools):
            messages = self._spell_out(messages)
        elif self._calling.lists_tools and not self._calling.writes_calls:
            messages = list(map(self._spell_calls, messages))
        return render_with_repairs(self._format, self._marked(messages), tools, self._spell_out)

    def results(
        self, calls: Sequence[Call], outcomes: Sequence[ToolOutcome], tools: Tools, round_: int
    ) -> str:
        """Returns the text that goes between the model's calls and its next turn."""
        if self._is_moss:
            return moss.results(calls, outcomes, self._codec)
        _, tools = self.advertise(None, tools)
        results = [self._codec.escape(outcome.text) for outcome in outcomes]
        if not self._calling.is_described and isinstance(self._format, JinjaFormat):
            return self._results_by_template(self._format, calls, results, tools)
        answered = {"role": "assistant", "content": ANSWER, "reasoning_content": ""}
        asked = {"role": "user", "content": ""}
        closed = self._format.render([asked, answered, asked]).partition(ANSWER)[2]
        closing = closed.removesuffix(self._format.user_turn("", 2))
        return closing + self._format.user_turn(
            "\n".join(map(RESULT_TAGS.format, results)) + GO_ON, round_
        )

    def _results_by_template(
        self, template: JinjaFormat, calls: Sequence[Call], results: Sequence[str], tools: Tools
    ) -> str:
        """Returns what the template writes for the results, from the end of the model's turn on."""
        hollow = [Call(self._codec.escape(call.name), {"argument": _ARGUMENT}) for call in calls]
        ids = [f"call{number:05}" for number in range(len(calls))]
        answers = [
            {"role": "tool", "name": call.name, "tool_call_id": id_, "content": result}
            for call, id_, result in zip(hollow, ids, results, strict=True)
        ]
        made = call_message(hollow, ids)
        if self._calling.dialect.then is None or self._calling.dialect is known.HARMONY:
            made["tool_calls"] = made["tool_calls"][:1]
        if not self._calling.writes_calls:
            made = {"role": "assistant", "content": _ARGUMENT, "reasoning_content": ""}

        def after_calls(*later: dict[str, Any]) -> str:
            text = template.sample([ASKED, made, *later], tools, prompt=bool(later))
            return text.split(_ARGUMENT, len(made.get("tool_calls", [made])))[-1]

        frame, found, _ = after_calls(*(m | {"content": _RESULT} for m in answers)).partition(
            _RESULT
        )
        if not found:
            raise RequestError("unsupported", "the chat template has no place for tool results")
        end = re.search(any_of(self._ends), frame)
        start = end.start() if end else len(shared_start(after_calls(), frame))
        # A template may add a turn of its own, which begins as that of the results does.
        last = self._calling.dialect.last
        if not end and last and last in frame[:start]:
            start = frame.rindex(last, 0, start) + len(last)
        return after_calls(*self._marked(answers))[start:]

    def _listed(self, system: str | None, tools: list[dict[str, Any]]) -> Tools:
        """Returns the tools in a form that the template lists whole, or None if it has none."""
        template, support = self._format, self._support
        if not (self._calling.lists_tools and isinstance(template, JinjaFormat) and support):
            return None
        for form in (tools, _filled_in(tools)) if support.lists_beside(system) else ():
            if template.sample([ASKED], form, prompt=True):
                return [
                    each if support.shows_parameters(each) else _restated(each) for each in form
                ]
        return None

    def _is_declared(self, name: str, history: str) -> bool:
        """Returns whether `history` lists the tool, in our description or as the template does.

        The bare name would prove nothing, since the user may have written it.
        """
        check_deadline()
        forms = [f'"name": "{name}"']
        if self._support and self._calling.lists_tools:
            forms.append(self._support.declaration_of(name))
        return any(form in history for form in forms)

    def _marked(self, messages: Messages) -> Messages:
        """Puts results in tags if the template writes them as a user's words.

        A model takes a bare result for a new question, and does not answer the old one.
        """
        if not self._support or self._support.marks_results:
            return messages
        marked: Messages = []
        for is_result, run in groupby(messages, _is_result):
            if is_result:
                marked += (each | {"content": RESULT_TAGS.format(each["content"])} for each in run)
                marked[-1]["content"] += GO_ON
            else:
                marked += run
        return marked

    def _describe(self, tools: list[dict[str, Any]]) -> str:
        listed = json.dumps(tools, ensure_ascii=False)
        return _INSTRUCTIONS.format(tools=listed, example=self.example)

    def _spell_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns the message with its calls written out in its content."""
        if "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        if self._calling.is_described or self._is_moss:
            written = f"<tool_call>{json.dumps(functions, ensure_ascii=False)}</tool_call>"
        else:
            written = self._calling.dialect.write([Call(**function) for function in functions])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": message["content"] + written}

    def _spell_out(self, messages: Messages) -> Messages:
        """Returns the messages with calls as the assistant's text, and results as the user's."""
        plain: Messages = []
        for is_result, run in groupby(messages, _is_result):
            if is_result:
                results = "\n".join(RESULT_TAGS.format(message["content"]) for message in run)
                plain.append({"role": "user", "content": results + GO_ON})
            else:
                plain += map(self._spell_calls, run)
        return plain


def _is_result(message: dict[str, Any]) -> bool:
    return bool(message["role"] == "tool")


def _restated(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the tool with its schema in its description too, since the template drops a part."""
    function = tool["function"]
    schema = _SCHEMA_LABEL + json.dumps(function["parameters"], ensure_ascii=False)
    description = f"{function.get('description', '')} {schema}".lstrip()
    return tool | {"function": function | {"description": description}}


def _filled_in(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the tools with all their optional fields, since some templates need those."""

    def whole(function: dict[str, Any]) -> dict[str, Any]:
        parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
        if isinstance(fields := parameters["properties"], dict):
            parameters["properties"] = {
                name: {"description": ""} | (field if isinstance(field, dict) else {})
                for name, field in fields.items()
            }
        return {"name": function["name"], "description": ""} | function | {"parameters": parameters}

    return [tool | {"function": whole(tool["function"])} for tool in tools]
