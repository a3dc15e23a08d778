"""How a conversation is written out. A format takes text that is already escaped."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from llmbus.protocol import RequestError
from llmbus.text.codec import Tokenizer
from llmbus.text.effort import Variables, effort_variables, switches
from llmbus.text.markup import ANSWER, THOUGHT, USER, shared_start, stand_in
from llmbus.text.reasoning import Thinking, find_thinking

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None

_ROUND = stand_in("round")
_EXCHANGE: Messages = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": ANSWER, "reasoning_content": ""},
]


class ChatFormat(ABC):
    stop_words: Sequence[str] = ()
    markup = ""  # all the text that the format itself may write
    knows_tools = False
    adds_bos = True  # whether the tokenizer's BOS belongs in front
    thinking: Thinking | None = None

    @abstractmethod
    def render(self, messages: Messages, tools: Tools = None) -> str:
        """The conversation, up to where the model writes.

        A last message from the assistant is a beginning for the model to go on from.
        """

    @abstractmethod
    def user_turn(self, text: str, round_: int | str) -> str:
        """What follows a closed turn, up to where the model writes."""

    @abstractmethod
    def closing(self, end_marker: str) -> str:
        """What follows the model's output, which ended with `end_marker` (or none)."""

    def first_turn(self, system: str | None, text: str, tools: Tools = None) -> str:
        opening = [{"role": "system", "content": system}] if system else []
        return self.render([*opening, {"role": "user", "content": text}], tools)

    @cached_property
    def around_user(self) -> list[str]:
        """What stands before and after the user's text."""
        return self.user_turn(USER, _ROUND).split(USER, 1)

    def marker_patterns(self) -> list[str]:
        """The same, as regular expressions."""
        return [re.escape(part).replace(_ROUND, r"\d+") for part in self.around_user]


class OwnFormat(ChatFormat):
    """The model's Jinja template. Its parts are learned by rendering stand-ins."""

    adds_bos = False

    def __init__(
        self, tokenizer: Tokenizer, variables: Variables, declared: Thinking | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self.markup = tokenizer.chat_template or ""
        self.knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self.markup))
        self._no_tools: Tools = None
        if not self.sample(_EXCHANGE):
            self._no_tools = []  # it loops over them without asking
        closed = self._render(_EXCHANGE, None, prompt=False).rpartition(ANSWER)[2]
        opening = [{"role": "system", "content": ANSWER}, {"role": "user", "content": USER}]
        self._takes_system = ANSWER in self.sample(opening, prompt=True)

        thoughtful = [_EXCHANGE[0], _EXCHANGE[1] | {"reasoning_content": THOUGHT}]
        sample = self.with_variables(switches(self.markup, on=True)).sample(thoughtful)
        self.thinking = find_thinking(self.markup, sample, declared)

        # Some models end a turn with a token that their configuration does not list as an EOS.
        end = closed.strip() or self._after_answer(USER)
        end = self.thinking.without_markers(end) if self.thinking else end
        self.stop_words = [t for t in tokenizer.special_tokens if end.strip().startswith(t)]

    def with_variables(self, variables: Variables) -> Self:
        changed = copy.copy(self)
        changed._variables = self._variables | variables
        vars(changed).pop("around_user", None)
        return changed

    @cached_property
    def efforts(self) -> Mapping[str, Variables]:
        """The variables for each `reasoning_effort`."""
        if not (thinking := self.thinking):
            return {}

        def works(variables: Variables) -> bool:
            prompt = self.with_variables(variables).sample(_EXCHANGE[:1], prompt=True).rstrip()
            opens_another_block = re.search(r"<[^<>/]*think[^<>]*>\Z", prompt)
            return bool(prompt) and (prompt.endswith(thinking.open) or not opens_another_block)

        return effort_variables(self.markup, works)

    def render(self, messages: Messages, tools: Tools = None) -> str:
        if not self._takes_system and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            return self._render(messages[:-1], tools, prompt=True) + str(messages[-1]["content"])
        return self._render(messages, tools, prompt=True)

    def sample(self, messages: Messages, tools: Tools = None, *, prompt: bool = False) -> str:
        """What the template makes of them; nothing, if it refuses."""
        try:
            return self._render(messages, tools, prompt=prompt)
        except RequestError:
            return ""

    def user_turn(self, text: str, round_: int | str) -> str:
        return self._after_answer(text).removeprefix(self._closing)

    def closing(self, end_marker: str) -> str:
        return self._closing

    @cached_property
    def _closing(self) -> str:
        closed = self._render(_EXCHANGE, None, prompt=False).rpartition(ANSWER)[2]
        return shared_start(closed, self._after_answer(USER).partition(USER)[0])

    def _after_answer(self, text: str) -> str:
        return self.render([*_EXCHANGE, {"role": "user", "content": text}]).partition(ANSWER)[2]

    def _render(self, messages: Messages, tools: Tools, *, prompt: bool) -> str:
        try:
            return self._tokenizer.render_chat(
                messages, tools or self._no_tools, prompt=prompt, **self._variables
            )
        except Exception as error:  # a template can raise anything
            problem = f"the model's chat template refused the conversation: {error}"
            raise RequestError("bad_request", problem) from None
