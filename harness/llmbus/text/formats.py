"""How a conversation is written out: by a named template, the model's own, or not at all.

A format takes text that is already escaped. `history` is a string, so besides rendering whole
message lists a format can add one turn to a rendered conversation and find the turns in one.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from llmbus.protocol import RequestError
from llmbus.text.catalog import PromptTemplate, fill
from llmbus.text.codec import Tokenizer

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None

# Stand-ins for content, to see what a template writes around it.
_USER, _OTHER, _ROUND = "\ue000user\ue001", "\ue000other\ue001", "\ue000round\ue001"


class ChatFormat(ABC):
    stop_words: Sequence[str] = ()
    markup = ""  # all the text that the format itself may write
    knows_tools = False
    adds_bos = True  # whether the tokenizer's BOS belongs in front

    @abstractmethod
    def render(self, messages: Messages, tools: Tools = None) -> str:
        """The conversation, up to where the model writes."""

    @abstractmethod
    def user_turn(self, text: str, round_: int | str) -> str:
        """What follows a closed turn, up to where the model writes."""

    @abstractmethod
    def closing(self, end_marker: str) -> str:
        """What follows the model's output, which ended with `end_marker` (or none)."""

    def first_turn(self, system: str | None, text: str, tools: Tools = None) -> str:
        opening = [{"role": "system", "content": system}] if system else []
        return self.render([*opening, {"role": "user", "content": text}], tools)

    def turn_starts(self, history: str, system: str | None, tools: Tools = None) -> list[int]:
        """Where the user's text begins in each turn. Cutting from one to another drops turns."""
        before = self.marker_patterns[0]
        if not before:
            return []
        head = self._head(history, system, tools)
        later = [found.end() for found in re.compile(before).finditer(history, head or 0)]
        return later if head is None else [head, *later]

    @cached_property
    def marker_patterns(self) -> list[str]:
        """Regular expressions for what stands before and after the user's text."""
        return [_pattern(part) for part in self.user_turn(_USER, _ROUND).split(_USER, 1)]

    def _head(self, history: str, system: str | None, tools: Tools) -> int | None:
        """The end of the system part and first marker, which some formats run together."""
        head = self.first_turn(system, _USER, tools).partition(_USER)[0]
        return len(head) if (system or tools) and history.startswith(head) else None


class RawFormat(ChatFormat):
    """No markers: the caller writes any that the model needs."""

    def render(self, messages: Messages, tools: Tools = None) -> str:
        return "\n".join(message["content"] for message in messages)

    def user_turn(self, text: str, round_: int | str) -> str:
        return text

    def closing(self, end_marker: str) -> str:
        return end_marker

    def turn_starts(self, history: str, system: str | None, tools: Tools = None) -> list[int]:
        """Turns leave no trace, so lines and sentences stand in for them."""
        head = self._head(history, system, tools) or 0
        return [head, *(m.end() for m in re.compile(r"\n|[.!?。] ?").finditer(history, head))]


class NamedFormat(ChatFormat):
    def __init__(self, template: PromptTemplate, bot_name: str, eos: str) -> None:
        self.template = template
        self.stop_words = template.stop_words
        self._end = template.end or next(iter(template.stop_words), eos)
        self.markup = "".join([template.system or "", template.user, *template.stop_words])
        self._bot_name = bot_name

    def render(self, messages: Messages, tools: Tools = None) -> str:
        parts = []
        round_ = 0
        for message in messages:
            if message["role"] == "system":
                parts.append(self._system_part(message["content"]))
            elif message["role"] == "assistant":
                parts.append(message["content"] + self.closing(self._end))
            else:
                round_ += 1
                parts.append(self.user_turn(message["content"], round_))
        if messages[-1]["role"] == "assistant":  # a beginning for the model to go on from
            parts[-1] = messages[-1]["content"]
        return "".join(parts)

    def user_turn(self, text: str, round_: int | str) -> str:
        return fill(self.template.user, input=text, round=round_, bot_name=self._bot_name)

    def closing(self, end_marker: str) -> str:
        return end_marker + self.template.separator

    def _system_part(self, system: str) -> str:
        if self.template.system is None:
            raise RequestError("unsupported", "this prompt template has no place for system text")
        return fill(self.template.system, system=system, round=1, bot_name=self._bot_name)

    def _head(self, history: str, system: str | None, tools: Tools) -> int | None:
        known = super()._head(history, system, tools)
        if known is not None or not self.template.system:
            return known
        # Only turn 0 carries `system`, and some system parts begin just as a user's turn does.
        before, _, after = self._system_part(_OTHER).partition(_OTHER)
        start = history.find(before, 0, len(before) + 32)  # a BOS may come first
        if not before or start < 0:
            return None
        ending = history.find(after, start + len(before))
        found = re.compile(self.marker_patterns[0]).match(history, ending + len(after))
        return found.end() if found and ending >= 0 else None


class OwnFormat(ChatFormat):
    """The model's Jinja template. Its parts are learned by rendering stand-ins."""

    adds_bos = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.markup = tokenizer.chat_template or ""
        self.knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self.markup))
        self._takes_system = True
        try:
            self._takes_system = _OTHER in self.first_turn(_OTHER, _USER)
        except RequestError:
            self._takes_system = False
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _OTHER}]
        closed = self._render(exchange, None, prompt=False).rpartition(_OTHER)[2]
        go_on = self.render([*exchange, {"role": "user", "content": _USER}]).rpartition(_OTHER)[2]
        self._closing = os.path.commonprefix([closed, go_on.partition(_USER)[0]])  # noqa: RUF071
        self._user_turn = go_on[len(self._closing) :]
        # Some models end a turn with a token that their configuration does not list as an EOS.
        ends = [t for t in tokenizer.special_tokens if self._closing.strip().startswith(t)]
        self.stop_words = ends

    def render(self, messages: Messages, tools: Tools = None) -> str:
        if not self._takes_system and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        # A last message from the assistant is a beginning for the model to go on from.
        if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            return self._render(messages[:-1], tools, prompt=True) + str(messages[-1]["content"])
        return self._render(messages, tools, prompt=True)

    def user_turn(self, text: str, round_: int | str) -> str:
        return self._user_turn.replace(_USER, text)

    def closing(self, end_marker: str) -> str:
        return self._closing or end_marker

    def _head(self, history: str, system: str | None, tools: Tools) -> int | None:
        known = super()._head(history, system, tools)
        if known is not None:
            return known
        # System text that only turn 0 carried can be found if the template opens it with a marker.
        before, _, after = self.first_turn(_OTHER, _USER).partition(_USER)[0].partition(_OTHER)
        marked = history.startswith(before) and not self.first_turn(None, _USER).startswith(before)
        ending = history.find(after, len(before)) if marked else -1
        return ending + len(after) if ending >= 0 else None

    def _render(self, messages: Messages, tools: Tools, *, prompt: bool) -> str:
        try:
            return self._tokenizer.render_chat(messages, tools, prompt=prompt)
        except Exception as error:  # a template can raise anything
            problem = f"the model's chat template refused the conversation: {error}"
            raise RequestError("bad_request", problem) from None


def _pattern(marker: str) -> str:
    return re.escape(marker).replace(_ROUND, r"\d+")
