"""Turns a request into the tokens that the model continues. Read `Prompter.prompt` first.

`prompters.py` chooses the prompter for a request, and `worker/generate/plan.py` calls it.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Self

import msgspec

from llmbus.media.pictures import Picture
from llmbus.protocol import Message, Request, RequestError
from llmbus.protocol.errors import context_overflow
from llmbus.protocol.requests import Function, Tool
from llmbus.settings import TextSettings
from llmbus.text.codec import LONG_CHARACTERS, MAX_EXACT_TOKENS, Codec, Tokenizer
from llmbus.text.compat import history
from llmbus.text.compat.formats import RawFormat
from llmbus.text.dialects.dialect import Dialect
from llmbus.text.dialects.finding import find_calling
from llmbus.text.formats import ChatFormat, JinjaFormat, Messages, Tools, Variables
from llmbus.text.images import PromptImages
from llmbus.text.markup import RESULT_TAGS
from llmbus.text.messages import for_template, join_parts
from llmbus.text.output_tokens import OutputTokens, markup_of
from llmbus.text.reasoning import ThinkingPlace
from llmbus.text.tool_prompts import ToolPrompts
from llmbus.text.tool_support import ToolSupport
from llmbus.text.truncation import Prompt, Rendering, drop_middle, drop_oldest

UNLIMITED = 2**62  # This is the context for a prompt that no model is going to read.
_SYSTEM_LABEL = "System instructions: "  # begins system text that stands in a user's turn


class Prompter:
    """Makes prompts in one chat format, with the worker's system text and the model's dialect."""

    def __init__(
        self,
        chat_format: ChatFormat,
        tokenizer: Tokenizer,
        system: str | None,
        settings: TextSettings,
        declared: Dialect | None,
    ) -> None:
        self.format = chat_format
        self._system = system
        self._settings = settings
        thinking = chat_format.thinking
        inner = " ".join(thinking.markers if thinking else ())
        # A token that is part of a thinking marker ends no turn, whatever the model's files say.
        eos = {tokenizer.decode([token]): token for token in tokenizer.eos_ids}
        self.eos_ids = frozenset(
            token for text, token in eos.items() if not text or text not in inner
        )
        self._ends = [*chat_format.stop_words, *(t for t in eos if t and eos[t] in self.eos_ids)]
        self.calling = find_calling(chat_format, self._ends, settings.tool_dialect, declared)

        dialect = self.calling.dialect
        calls = "" if self.calling.is_described else dialect.first + dialect.last
        self.codec = Codec(tokenizer, chat_format.markup + inner + calls + RESULT_TAGS)
        self.is_chat = isinstance(chat_format, JinjaFormat)
        self._support = ToolSupport(chat_format) if isinstance(chat_format, JinjaFormat) else None
        self.output_tokens = OutputTokens(chat_format, dialect, self.codec)

    @property
    def tool_prompts(self) -> ToolPrompts:
        return ToolPrompts(self.format, self.calling, self._support, self.codec, self._ends)

    @cached_property
    def markup_tokens(self) -> dict[str, int]:
        """Returns the special and added tokens in the dialect's markup, with their ids."""
        tokenizer, markup = self.codec.tokenizer, markup_of(self.calling.dialect)
        whole = {**tokenizer.special_tokens, **tokenizer.added_tokens}
        return {
            t: i for t, i in whole.items() if len(t.strip()) > 2 and not t.isalnum() and t in markup
        }

    def is_told_to_think(self) -> bool:
        return isinstance(self.format, JinjaFormat) and self.format.is_told_to_think

    def with_variables(self, effort: str | None, variables: Variables) -> Self:
        """Returns a prompter whose template gets a request's reasoning effort and variables."""
        if not (isinstance(self.format, JinjaFormat) and (effort or variables)):
            return self
        implied = self.format.efforts.get(effort, {}) if effort else {}
        changed = copy.copy(self)
        changed.format = self.format.with_variables(implied | self.codec.escape_all(variables))
        return changed

    def with_pictures(self, pictures: Mapping[str, Picture]) -> Self:
        """Returns a prompter for a request that has these pictures, by their names."""
        if not pictures:
            return self
        if not self.format.images:
            cure = "send messages, or start the worker with --prompt-template auto"
            raise RequestError("unsupported", f"a raw text has no place for a picture; {cure}")
        changed = copy.copy(self)
        changed.codec = copy.copy(self.codec)
        changed.codec.images = PromptImages(self.format.images, pictures)
        return changed

    def prompt(
        self, request: Request, functions: Sequence[Function], context: int, reply_tokens: int
    ) -> Prompt:
        """Makes the request's prompt, in which `functions` are offered as tools.

        This is the whole pipeline, and its stages are given only the fields that they need. A
        prompt that is truncated leaves `reply_tokens` of the context free. Raises RequestError if
        the prompt does not fit `context`.
        """
        if isinstance(request.prompt, list):  # Token ids skip every stage.
            return self._from_ids(request.prompt, context)

        # 1. Render the conversation, from whichever of its three forms the request has.
        system = None if request.system is None else self.escape(request.system)
        tools, prefill = self.tools(functions), None
        if request.prompt is not None:
            rendering = history.with_turn(self.format, request.prompt, "", None)
        elif request.messages is not None and not request.history:
            messages = self._normalize_messages(request.messages, system)
            prefill = _take_prefill(messages) if self.is_chat else None
            rendering = self._render_messages(messages, tools)
        else:
            text = join_parts(request.next_turn or "", self.escape, self.format)
            past = request.history or ""
            rendering = self._render_turn(text, past, request.turns, system, tools)
        whole = rendering.without(0)

        # 2. Begin the assistant's turn. Scores and beams are of the answer, so they skip thinking.
        skip_thinking = request.is_scoring or request.num_beams > 1
        ending, place = self._begin_reply(whole, prefill, skip_thinking=skip_thinking)

        # 3. Tokenize, and truncate if that is allowed. The original's clients cannot ask for
        # truncation and their history grows without end, so a history loses old turns by default.
        default_mode = "oldest" if request.history else "error"
        mode = request.truncation or self._settings.truncate or default_mode
        if self.codec.images and mode in ("middle", "auto"):  # An image has no middle to lose.
            mode = "oldest" if mode == "auto" else "error"
        room = context - max(1, reply_tokens)
        prompt = self._tokenize_to_fit(rendering, whole, ending, mode, context, room)

        # 4. Refuse a prompt that is still too long.
        if len(prompt.ids) >= context:
            could_cut = mode in ("error", "oldest") and not self.codec.images
            raise context_overflow(self._count(prompt), context, could_cut=could_cut)
        if (images := self.codec.images) and self.format.images:
            token = self.codec.controls[self.format.images.format.token]
            prompt = replace(prompt, images=images.place(prompt.text, prompt.ids, token))
        return replace(prompt, place=place)

    def tools(self, functions: Sequence[Function]) -> Tools:
        """Returns the functions that the prompt lists, as the escaped `tools` of a template."""
        listed = (each for each in functions if not each.defer_loading)
        shown = [Tool(function=msgspec.structs.replace(each, strict=None)) for each in listed]
        tools: Tools = self.codec.escape_all(msgspec.to_builtins(shown))
        return tools

    def escape(self, text: str, keep: Collection[int] = ()) -> str:
        """Escapes control tokens, except in the raw format, where the caller writes the markers."""
        return text if isinstance(self.format, RawFormat) else self.codec.escape(text, keep=keep)

    def as_past_turn(self, prompt: Prompt, turn: list[Message]) -> str | None:
        """Returns `prompt` and `turn` as a `history`, or None if the template allows none.

        The next prompt that is made from this history equals the one that `messages` would give.
        """
        if not isinstance(self.format, JinjaFormat):
            return None
        messages = for_template(turn, self.codec, self.escape, self.format)
        try:
            return history.as_past_turn(
                self.format, prompt.text, messages, self.tool_prompts.render
            )
        except RequestError:
            return None

    def _from_ids(self, ids: list[int], context: int) -> Prompt:
        tokenizer = self.codec.tokenizer
        if max(ids, default=0) >= tokenizer.size:
            raise RequestError("bad_request", f"token ids go from 0 to {tokenizer.size - 1}")
        if len(ids) >= context:
            raise context_overflow(len(ids), context, could_cut=False)
        return Prompt(tokenizer.decode(ids), ids)

    def _normalize_messages(self, given: list[Message], own_system: str | None) -> Messages:
        """Returns the messages for the template, with a user's message among them.

        The first is always a system message, which may be empty. It joins all the leading system
        text.
        """
        messages = for_template(given, self.codec, self.escape, self.format)
        leading = next((i for i, m in enumerate(messages) if m["role"] != "system"), None)
        if leading is None:  # The model needs a user's message to answer.
            leading = len(messages) - 1
            messages[-1]["role"] = "user"
        systems = [message["content"] for message in messages[:leading]]
        if own_system is not None or not systems:
            systems.insert(0, self._system if own_system is None else own_system)
        system = {"role": "system", "content": "\n\n".join(filter(None, systems))}
        if not any(message["role"] == "user" for message in messages):
            return [system, {"role": "user", "content": ""}, *messages[leading:]]
        return [system, *messages[leading:]]

    def _render_messages(self, messages: Messages, tools: Tools) -> Rendering:
        """Renders normalized messages. Each user's message begins a turn that may be dropped."""
        system, listed = self.tool_prompts.advertise(messages[0]["content"], tools)
        starts = [1, *(i for i, m in enumerate(messages) if i > 1 and m["role"] == "user")]

        def without(turns: int) -> str:
            kept = _opening(system) + messages[starts[turns] :]
            return self.tool_prompts.render(kept, listed, offered=bool(tools))

        return Rendering(len(starts) - 1, without)

    def _render_turn(
        self, text: str, past: str, turns: int, own_system: str | None, tools: Tools
    ) -> Rendering:
        """Renders the user's `text` as the turn that follows the history `past`, of `turns` turns.

        `own_system` is the request's system text, which replaces the worker's.
        """
        system = self._system if own_system is None else own_system
        system, listed = self.tool_prompts.advertise(system, tools)
        if past or (turns and self.format.adds_bos):

            @cache
            def opened_by(opening: str) -> Rendering:
                turn = self.format.user_turn(opening + text, turns + 1)
                return history.with_turn(self.format, past, turn, system, listed)

            def without(dropped: int) -> str:
                """A history's head is written, so what the kept part lacks opens the new turn."""
                plain = opened_by("").without(dropped)
                kept = plain[: plain.rfind(text)]
                opening = self._unheard(own_system, kept, listed)
                opening += self.tool_prompts.introduce(kept, tools) if past else ""
                return opened_by(opening).without(dropped) if opening else plain

            return Rendering(opened_by("").turns, without)
        messages = [*_opening(system), {"role": "user", "content": text}]
        return Rendering(0, lambda _: self.tool_prompts.render(messages, listed))

    def _unheard(self, system: str | None, past: str, tools: Tools) -> str:
        """Returns a paragraph with the system text, unless that is the one in force in `past`."""
        if not (system := (system or "").strip()):
            return ""
        paragraph = f"{_SYSTEM_LABEL}{system}\n\n"
        if (latest := past.rfind(_SYSTEM_LABEL)) >= 0:
            return "" if past.startswith(paragraph, latest) else paragraph
        return "" if system in history.head_of(self.format, past, system, tools) else paragraph

    def _begin_reply(
        self, text: str, prefill: dict[str, str] | None, *, skip_thinking: bool
    ) -> tuple[str, ThinkingPlace]:
        """Returns what follows the template's `text`, and where that leaves the model.

        That is the prefill with the thinking markers that it needs, or the markers that skip
        thinking.
        """
        thinking, said = self.format.thinking, prefill["content"] if prefill else ""
        if not thinking:
            return said, ThinkingPlace.ANSWERING if said else ThinkingPlace.BEFORE
        opening = "" if thinking.place(text) is ThinkingPlace.INSIDE else thinking.open
        if thought := prefill and prefill.get("reasoning_content"):
            then = thinking.ending + thinking.text_before_answer("") + said if said else ""
            said = thought + then
        elif said.lstrip().startswith(thinking.open):
            said = said.lstrip().removeprefix(thinking.open)
        elif thinking.close not in said:
            if not (said or skip_thinking):
                return "", thinking.place(text)
            return thinking.text_before_answer(text) + said, ThinkingPlace.ANSWERING
        else:
            opening = ""
        _, closed, answer = said.rpartition(thinking.close)
        after = (
            ThinkingPlace.ANSWERING
            if thinking.without_markers(answer).strip()
            else ThinkingPlace.AFTER
        )
        return opening + said, after if closed else ThinkingPlace.INSIDE

    def _tokenize_to_fit(
        self, rendering: Rendering, whole: str, ending: str, mode: str, context: int, room: int
    ) -> Prompt:
        """Tokenizes `whole + ending`, and truncates it to `room` tokens as far as `mode` allows.

        `whole` is the text of `rendering` with all its turns.
        """
        # Only a prompt that may lose its middle is tokenized beyond the context.
        max_tokens = None if mode in ("middle", "auto") else context
        prompt = original = self._encode(whole + ending, max_tokens)
        if len(prompt.ids) > room and mode in ("oldest", "auto") and rendering.turns:
            prompt = drop_oldest(
                rendering.turns,
                lambda n: self._encode(rendering.without(n) + ending, max_tokens),
                room,
            )
        if len(prompt.ids) > room and mode in ("middle", "auto"):
            prompt = drop_middle(prompt, self.codec, self.format.marker_patterns(), room)
        if prompt is not original and len(prompt.ids) < context:
            counted = original if max_tokens is None else self._encode(whole + ending, None)
            prompt = replace(prompt, truncated=len(counted.ids) - len(prompt.ids))
        return prompt

    def _encode(self, text: str, max_tokens: int | None) -> Prompt:
        max_tokens = None if max_tokens is None or max_tokens >= UNLIMITED else max_tokens
        ids = self.codec.encode(self.codec.with_one_bos(text), max_tokens=max_tokens)
        if max_tokens is not None and len(ids) > max_tokens and len(text) > LONG_CHARACTERS:
            # These are only the first tokens, which framing might shorten until they seemed to fit.
            return Prompt(text, ids)
        return Prompt(text, self.codec.frame(ids, add_prefix=self.format.adds_bos))

    def _count(self, prompt: Prompt) -> str:
        """Words the token count of a prompt that is too long, and may hold only its first ids."""
        if len(prompt.text) > MAX_EXACT_TOKENS:
            return f"at least {len(prompt.ids)}"
        return str(len(self._encode(prompt.text, None).ids))


def _opening(system: str | None) -> Messages:
    return [{"role": "system", "content": system}] if system else []


def _take_prefill(messages: Messages) -> dict[str, str] | None:
    """Removes the assistant's last messages, and returns them joined as the prefill."""
    taken = []
    while messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
        taken.append(messages.pop())
    content = "\n\n".join(message["content"] for message in reversed(taken))
    return taken[-1] | {"content": content} if taken else None
