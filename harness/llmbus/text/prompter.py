"""Turns a request into the tokens that the model continues."""

import json
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec

from llmbus.protocol import Message, Request, RequestError, StartupError
from llmbus.protocol.requests import Function, Tool, ToolCall
from llmbus.settings import Settings
from llmbus.text.catalog import Catalog, built_in, fill
from llmbus.text.codec import Codec, Tokenizer
from llmbus.text.dialects import DIALECTS, detect_dialect
from llmbus.text.fitting import Prompt, drop_middle, drop_oldest
from llmbus.text.formats import ChatFormat, Messages, NamedFormat, OwnFormat, RawFormat, Tools
from llmbus.text.tool_prompts import ToolPrompts

log = logging.getLogger(__name__)

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# How many old turns there are, and the conversation without that many of them.
_Rendering = tuple[int, Callable[[int], str]]


class Prompter:
    """One chat format with the worker's system text."""

    def __init__(
        self, chat_format: ChatFormat, tokenizer: Tokenizer, system: str | None, dialect: str
    ) -> None:
        self.format = chat_format
        self.dialect = DIALECTS.get(dialect) or detect_dialect(
            chat_format.markup, knows_tools=chat_format.knows_tools
        )
        self.codec = Codec(tokenizer, chat_format.markup)
        self.tool_prompts = ToolPrompts(chat_format, self.dialect, self.codec)
        self._system = system

    def prompt(
        self, request: Request, functions: Sequence[Function], context: int, reply_tokens: int
    ) -> Prompt:
        """Fits `context`, leaving room for a reply if there is anything that may be dropped."""
        mode = request.truncate or ("error" if request.prompt is not None else "oldest")
        if isinstance(request.prompt, list):
            prompt = self._from_ids(request.prompt)
        else:
            prompt = self._fitted(request, functions, mode, context - max(1, reply_tokens))
        if len(prompt.ids) >= context:
            cure = "Shorten it" + ("" if mode == "middle" else ', or set "truncate": "middle"')
            counts = f"{len(prompt.ids)} tokens, and the context holds {context} with the reply"
            raise RequestError("context_overflow", f"the prompt has {counts}. {cure}")
        return prompt

    def _fitted(
        self, request: Request, functions: Sequence[Function], mode: str, room: int
    ) -> Prompt:
        tools = self.codec.escape_all(msgspec.to_builtins([Tool(function=f) for f in functions]))
        if isinstance(request.prompt, str):
            turns, without = self._from_history(request.prompt, "", None)
        elif request.messages is not None:
            turns, without = self._from_messages(request, request.messages, tools)
        else:
            turns, without = self._from_text(request, tools)

        prompt = self._encode(without(0))
        if len(prompt.ids) <= room or mode == "error":
            return prompt
        if mode == "middle":
            return drop_middle(prompt, self.codec, self.format.marker_patterns, room)
        return drop_oldest(prompt, turns, lambda n: self._encode(without(n)), room)

    def _from_ids(self, ids: list[int]) -> Prompt:
        tokenizer = self.codec.tokenizer
        if max(ids, default=0) >= tokenizer.size:
            raise RequestError("bad_request", f"token ids go from 0 to {tokenizer.size - 1}")
        return Prompt(tokenizer.decode(ids), ids)

    def _encode(self, text: str) -> Prompt:
        ids = self.codec.frame(self.codec.encode(text), add_prefix=self.format.adds_bos)
        return Prompt(text, ids)

    def escape(self, text: str, keep: Collection[int] = ()) -> str:
        """Without a template the caller writes the markers, so there they stay markers."""
        return text if isinstance(self.format, RawFormat) else self.codec.escape(text, keep=keep)

    def _system_text(self, request: Request) -> str | None:
        return self._system if request.system is None else self.escape(request.system)

    def _from_text(self, request: Request, tools: Tools) -> _Rendering:
        text = self.escape(request.text or "")
        introduction = self.tool_prompts.introduce(request.history, tools)
        system, tools = self.tool_prompts.advertise(self._system_text(request), tools)
        if request.history:
            turn = self.format.user_turn(introduction + text, request.turns + 1)
            return self._from_history(request.history, turn, system, tools)
        if request.turns and not tools and self.format.adds_bos:
            return self._from_history("", self.format.user_turn(text, request.turns + 1), None)
        return 0, lambda _: self.format.first_turn(system, text, tools)

    def _from_history(
        self, history: str, turn: str, system: str | None, tools: Tools = None
    ) -> _Rendering:
        whole = history + turn
        starts = [s for s in self.format.turn_starts(whole, system, tools) if s <= len(history)]
        if own := self.format.turn_starts(turn, None)[:1] if turn else []:
            starts = sorted({*starts, len(history) + own[0]})
        starts = [start for start in starts if start < len(whole)]
        return max(
            0, len(starts) - 1
        ), lambda n: whole[: starts[0]] + whole[starts[n] :] if n else whole

    def _from_messages(self, request: Request, given: list[Message], tools: Tools) -> _Rendering:
        messages = [self._message(message) for message in given]
        systems = []
        while messages and messages[0]["role"] == "system":
            systems.append(messages.pop(0)["content"])
        if request.system is not None or not systems:
            systems.insert(0, self._system_text(request))
        system, tools = self.tool_prompts.advertise("\n\n".join(filter(None, systems)), tools)
        opening: Messages = [{"role": "system", "content": system}] if system else []
        if not any(message["role"] == "user" for message in messages):
            raise RequestError("bad_request", 'messages needs one with the role "user"')
        starts = [0, *(i for i, m in enumerate(messages) if i and m["role"] == "user")]
        return len(starts) - 1, lambda n: self.format.render(
            opening + self.tool_prompts.spell_out(messages[starts[n] :]), tools
        )

    def _message(self, message: Message) -> dict[str, Any]:
        """As chat templates expect it: content a string, arguments an object, no empty keys."""
        role = _ROLES.get(message.role.strip().lower())
        if role is None:
            raise RequestError("bad_request", f"a role must be one of {', '.join(_ROLES)}")
        parts = message.content if isinstance(message.content, list) else [message.content or ""]
        if any(not isinstance(part, str) and part.type != "text" for part in parts):
            raise RequestError("unsupported", 'only content parts of type "text" can be read')
        content = "\n".join(part if isinstance(part, str) else part.text for part in parts)
        optional = {
            "name": message.name,
            "tool_call_id": message.tool_call_id,
            "tool_calls": [_tool_call(call) for call in message.tool_calls or []],
        }
        given = self.codec.escape_all({key: value for key, value in optional.items() if value})
        # The model's own markup, such as <think>, is for the template to read. It opens no turn.
        own = self.codec.tokenizer.added_tokens.values() if role == "assistant" else ()
        return {"role": role, "content": self.escape(content, set(own)), **given}


class Prompters:
    """Chooses the prompter for a request."""

    def __init__(self, settings: Settings, catalog: Catalog, tokenizer: Tokenizer) -> None:
        system = settings.system
        if settings.system_template:
            text = catalog.system_text(settings.system_template)
            system = fill(text, bot_name=settings.bot_name, round=1)
        chosen = _choose_format(settings, catalog, tokenizer)
        if isinstance(chosen, NamedFormat) and chosen.template.system is None and system:
            log.warning("%s has no place for system text; it is unused", settings.prompt_template)
            system = None
        _say_if_reworded(settings, catalog, has_system=bool(system))

        self.text = self.messages = Prompter(chosen, tokenizer, system, settings.tool_dialect)
        self.raw = Prompter(RawFormat(), tokenizer, None, settings.tool_dialect)
        if isinstance(chosen, RawFormat) and tokenizer.chat_template:
            log.info("text is sent raw; --prompt-template auto would use the model's chat template")
            own = _own_format(tokenizer)
            self.messages = Prompter(own, tokenizer, system, settings.tool_dialect)

    def choose(self, request: Request) -> Prompter:
        if request.prompt is not None:
            return self.raw
        return self.text if request.messages is None else self.messages


def _choose_format(settings: Settings, catalog: Catalog, tokenizer: Tokenizer) -> ChatFormat:
    name = settings.prompt_template
    if name == "auto" and tokenizer.chat_template:
        return _own_format(tokenizer)
    if name in ("auto", "raw"):
        return RawFormat()
    eos = tokenizer.decode(sorted(tokenizer.eos_ids)[:1])
    return NamedFormat(catalog.prompt_template(name), settings.bot_name, eos)


def _own_format(tokenizer: Tokenizer) -> OwnFormat:
    try:
        return OwnFormat(tokenizer)
    except RequestError as error:
        raise StartupError(f"{error}; name a format with --prompt-template") from None


def _say_if_reworded(settings: Settings, catalog: Catalog, *, has_system: bool) -> None:
    name, system_name = settings.prompt_template, settings.system_template
    reworded = []
    if has_system and name in catalog.prompt and catalog.prompt_template(name).reworded:
        reworded.append(f"the preamble of {name}")
    if system_name and catalog.system_text(system_name) == built_in().system.get(system_name):
        reworded.append(f"the system text {system_name}")
    if reworded:
        log.warning(
            "llmbus words %s differently from XTuner; for the exact sentences, point "
            "--templates-from at XTuner's templates.py",
            " and ".join(reworded),
        )


def _tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            name = json.dumps(call.function.name[:64])
            problem = f"the arguments of the call to {name} must be a JSON object"
            raise RequestError("bad_request", problem) from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "call00000", "type": "function", "function": function}
