"""Chat formats, which write a conversation out as text for `prompter.py`.

`JinjaFormat` runs the model's own chat template, and `compat/formats.py` holds the other formats. A
format takes text that is already escaped.
"""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self, get_args

from llmbus.media.pictures import ImageFormat
from llmbus.protocol import RequestError
from llmbus.protocol.requests import Effort
from llmbus.text.codec import Tokenizer
from llmbus.text.images import ImageMarkup
from llmbus.text.markup import ANSWER, THOUGHT, USER, placeholder, shared_start
from llmbus.text.reasoning import ThinkingMarkers, find_thinking

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None
Variables = dict[str, Any]  # These are given to a Jinja template beside the messages.

_ROUND = placeholder("round")
_EXCHANGE: Messages = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": ANSWER, "reasoning_content": ""},
]

_LEVELS: tuple[str, ...] = get_args(Effort)[1:]
# A template may pass these on to the model without naming them.
_USUAL_LEVELS = ("low", "medium", "high")
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort")
# For each variable that templates use, these values turn thinking on and off.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "disable_reasoning": (False, True),
    "thinking_budget": (-1, 0),
}


class ChatFormat(ABC):
    """One way to write a conversation as the text of a prompt."""

    stop_words: Sequence[str] = ()
    markup = ""  # This holds all the text that the format itself may write.
    knows_tools = False
    adds_bos = True  # This says whether the tokenizer's BOS belongs in front.
    thinking: ThinkingMarkers | None = None
    images: ImageMarkup | None = None

    @abstractmethod
    def render(self, messages: Messages, tools: Tools = None) -> str:
        """Returns the conversation up to where the model writes.

        A last message from the assistant is a prefill, which the model continues.
        """

    @abstractmethod
    def user_turn(self, text: str, round_: int | str) -> str:
        """Returns the text of a user's turn behind a closed turn, up to where the model writes."""

    @abstractmethod
    def closing(self, end_marker: str) -> str:
        """Returns the text that closes the model's turn.

        `end_marker` ended it, and may be empty.
        """

    def first_turn(self, system: str | None, text: str, tools: Tools = None) -> str:
        opening = [{"role": "system", "content": system}] if system else []
        return self.render([*opening, {"role": "user", "content": text}], tools)

    @cached_property
    def around_user(self) -> list[str]:
        """Returns the markup before the user's text in a turn, and the markup after it."""
        return self.user_turn(USER, _ROUND).split(USER, 1)

    def marker_patterns(self) -> list[str]:
        """Returns `around_user` as regular expressions that match any round's number."""
        return [re.escape(part).replace(_ROUND, r"\d+") for part in self.around_user]


class JinjaFormat(ChatFormat):
    """The model's own chat template. Its markup is learned by rendering placeholders."""

    adds_bos = False

    def __init__(
        self, tokenizer: Tokenizer, variables: Variables, declared: ThinkingMarkers | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._variables = variables
        self.markup = tokenizer.chat_template or ""
        self.knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self.markup))
        self._no_tools: Tools = None
        if not self.sample(_EXCHANGE):
            self._no_tools = []  # The template loops over the tools without checking for None.
        closed = self._render(_EXCHANGE, None, prompt=False).rpartition(ANSWER)[2]
        opening = [{"role": "system", "content": ANSWER}, {"role": "user", "content": USER}]
        self._takes_system = ANSWER in self.sample(opening, prompt=True)

        thoughtful = [_EXCHANGE[0], _EXCHANGE[1] | {"reasoning_content": THOUGHT}]
        sample = self.with_variables(_thinking_switches(self.markup, on=True)).sample(thoughtful)
        switched_off = self.with_variables(_thinking_switches(self.markup, on=False))
        thoughtless = switched_off.sample(_EXCHANGE[:1], prompt=True)
        self.thinking = find_thinking(self.markup, sample, thoughtless, declared)

        # Some models end a turn with a token that their configuration does not list as an EOS.
        end = closed.strip() or self._after_answer(USER)
        end = self.thinking.without_markers(end) if self.thinking else end
        self.stop_words = [t for t in tokenizer.special_tokens if end.strip().startswith(t)]

    def take_images(self, image_format: ImageFormat) -> None:
        self.images = ImageMarkup(image_format, lambda sample: self._run(sample, None, prompt=True))

    def with_variables(self, variables: Variables) -> Self:
        changed = copy.copy(self)
        changed._variables = self._variables | variables
        vars(changed).pop("around_user", None)
        return changed

    @cached_property
    def efforts(self) -> Mapping[str, Variables]:
        """Maps each `reasoning_effort` to the template variables that ask for it."""
        if not (thinking := self.thinking):
            return {}

        def works(variables: Variables) -> bool:
            prompt = self.with_variables(variables).sample(_EXCHANGE[:1], prompt=True).rstrip()
            opens_another_block = re.search(r"<[^<>/]*think[^<>]*>\Z", prompt)
            return bool(prompt) and (prompt.endswith(thinking.open) or not opens_another_block)

        return _effort_variables(self.markup, works)

    @property
    def is_told_to_think(self) -> bool:
        """Returns whether the variables give another prompt than those that turn thinking off.

        If not, the template may only know the markers, and belong to a model that never thinks.
        """
        off = self.with_variables(self.efforts.get("none", {}))
        return self.sample(_EXCHANGE[:1], prompt=True) != off.sample(_EXCHANGE[:1], prompt=True)

    def turn_openings(self) -> list[str]:
        """Returns the markup with which the turns of the user and of the model begin."""
        asked, prompt = (self.sample(_EXCHANGE[:1], prompt=each) for each in (False, True))
        return [self.around_user[0], prompt.removeprefix(asked) if prompt.startswith(asked) else ""]

    def render(self, messages: Messages, tools: Tools = None) -> str:
        if not self._takes_system and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            return self._render(messages[:-1], tools, prompt=True) + str(messages[-1]["content"])
        return self._render(messages, tools, prompt=True)

    def sample(self, messages: Messages, tools: Tools = None, *, prompt: bool = False) -> str:
        """Returns what the template renders for `messages`, or "" if it refuses them."""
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
        if self.images:
            return self.images.through_template(
                messages, partial(self._run, tools=tools, prompt=prompt)
            )
        return self._run(messages, tools, prompt=prompt)

    def _run(self, messages: Messages, tools: Tools, *, prompt: bool) -> str:
        try:
            return self._tokenizer.render_chat(
                messages, tools or self._no_tools, prompt=prompt, **self._variables
            )
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refused the conversation: {error}"
            raise RequestError("bad_request", problem) from None


def _thinking_switches(markup: str, *, on: bool) -> Variables:
    """Returns the variables that turn thinking on or off in a template with this source."""
    known = dict(_SWITCHES)
    if _quotes(markup, "enabled"):  # Other templates have a thinking_mode with other values.
        known["thinking_mode"] = ("enabled", "disabled")
    return {name: values[not on] for name, values in known.items() if name in markup}


def _effort_variables(markup: str, works: Callable[[Variables], bool]) -> dict[str, Variables]:
    """Maps each effort to the variables of the nearest level that `works` with the template."""
    names = [name for name in _LEVEL_VARIABLES if name in markup]
    on, off = _thinking_switches(markup, on=True), _thinking_switches(markup, on=False)
    levels = [
        level
        for level in _LEVELS
        if (level in _USUAL_LEVELS or _quotes(markup, level))
        and works(on | dict.fromkeys(names, level))
    ]
    if not levels:
        return dict.fromkeys(_LEVELS, on) | {"none": off}

    def nearest(effort: str) -> str:
        return min(levels[::-1], key=lambda it: abs(_LEVELS.index(it) - _LEVELS.index(effort)))

    nothing = next((word for word in ("none", "no_think") if _quotes(markup, word)), levels[0])
    lowest = off | dict.fromkeys(names, nothing)
    found = {effort: on | dict.fromkeys(names, nearest(effort)) for effort in _LEVELS}
    return found | {"none": lowest if works(lowest) else off}


def _quotes(markup: str, word: str) -> bool:
    return bool(re.search(rf"[\"']{word}[\"']", markup))
