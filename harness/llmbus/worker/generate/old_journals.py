"""Finishes replies that earlier releases began, whose journals are of formats 1 and 2.

Such a journal has no digest of its prompt. To replay it, the prompt must be made again by the rules
that held then, and with the tokenizer that was used then. Only the wording around tools and cut
thinking is today's, which changes no token that was stored. `tasks.py` asks `OldPlanners` once it
has read a journal, so that no other module needs to know those rules.
"""

import asyncio
import copy
import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import msgspec

from llmbus.backends.interface import Model
from llmbus.concurrency import in_own_thread
from llmbus.engine.jobs import Adapter
from llmbus.protocol import ParsedRequest, Request
from llmbus.text.codec import Tokenizer
from llmbus.text.compat.formats import RawFormat
from llmbus.text.compat.moss import MOSS
from llmbus.text.dialects import known
from llmbus.text.dialects.finding import ToolCalling
from llmbus.text.formats import ChatFormat
from llmbus.text.output_tokens import OutputTokens
from llmbus.text.prompter import Prompter
from llmbus.text.prompters import Prompters
from llmbus.worker.generate.plan import Pictures, Plan, Planner
from llmbus.worker.generate.progress import JOURNAL_FORMAT
from llmbus.worker.generate.sampling_defaults import SamplingDefaults


class OldPlanners:
    """Keeps a planner for each old format, which it builds when a journal first needs it."""

    def __init__(
        self,
        model: Model,
        make_prompters: Callable[[Tokenizer], Prompters],
        make_planner: Callable[[type[Planner], Prompters], Planner],
    ) -> None:
        # Earlier releases used transformers' AutoTokenizer, which splits some texts differently.
        load_tokenizer = model.auto_tokenizer or (lambda: model.tokenizer)
        self._prompters = cache(lambda: make_prompters(load_tokenizer()))
        self._make_planner = make_planner
        self._planners: dict[type[Planner], asyncio.Task[Planner]] = {}

    async def get(self, journal_format: int) -> Planner | None:
        """Returns the planner for a journal of this format, or None if the format is today's."""
        if journal_format == JOURNAL_FORMAT:
            return None
        kind = _Format1Planner if journal_format == 1 else _Format2Planner
        if kind not in self._planners:
            building = in_own_thread(lambda: self._make_planner(kind, self._prompters()))
            self._planners[kind] = asyncio.create_task(building)
        return await asyncio.shield(self._planners[kind])


class _Format2Planner(Planner):
    """Plans as today, after it has translated the fields whose meaning has changed since.

    The model then chose whether to think, and its output was read as text whatever its tokens.
    """

    async def plan(
        self,
        incoming: ParsedRequest,
        adapter: Adapter | None,
        pictures: Pictures,
        *,
        serial: str,
        salt: str,
    ) -> Plan:
        migrated = replace(incoming, request=_migrate(incoming.request, self._defaults))
        plan = await super().plan(migrated, adapter, pictures, serial=serial, salt=salt)
        return replace(plan, opens_thinking=False, rules=replace(plan.rules, bare_openers=()))

    async def _prompter(self, request: Request, size: int) -> Prompter:
        prompter = copy.copy(await super()._prompter(request, size))
        prompter.calling = _calling_in_format_2(prompter.calling)
        vars(prompter).pop("markup_tokens", None)  # It was cached for today's dialect.
        prompter.output_tokens = OutputTokens(RawFormat(), prompter.calling.dialect, prompter.codec)
        return prompter


class _Format1Planner(_Format2Planner):
    """Format 1 also knew nothing of thinking or strict calls, and it guessed the dialect."""

    async def _prompter(self, request: Request, size: int) -> Prompter:
        prompter = await super()._prompter(request, size)
        prompter.format = copy.copy(prompter.format)
        prompter.format.thinking = None
        if self._settings.tool_dialect == "auto" and prompter.calling.dialect is not MOSS:
            prompter.calling = _guess_calling(prompter.format)
        return prompter

    async def _strict_calls(self, *_: object) -> None:
        return None


def _calling_in_format_2(today: ToolCalling) -> ToolCalling:
    """Returns how calls were read then. For a form that was not yet known, JSON was described."""
    dialect = today.dialect
    is_new = dialect.notation.name == "elements" or any(
        "{name}" in opener or opener.startswith("Action:") for opener in dialect.openers
    )
    if is_new or (today.is_described and dialect.first == known.JSON.first):
        return ToolCalling(known.JSON)
    if dialect.skips_thinking:
        return replace(today, dialect=replace(dialect, skips_thinking=False))
    return today


def _guess_calling(chat_format: ChatFormat) -> ToolCalling:
    """Guesses the dialect from words in the template's source, as format 1 did."""
    native, dialect = chat_format.knows_tools, known.JSON
    if native and "[TOOL_CALLS]" in chat_format.markup:
        dialect = known.MISTRAL
    elif native and "ipython" in chat_format.markup:
        dialect = known.LLAMA3
    return ToolCalling(dialect, native, native)


def _migrate(request: Request, defaults: SamplingDefaults) -> Request:
    """Returns the request that asks today for what `request` meant in formats 1 and 2."""
    then = msgspec.structs.replace(request)
    # A conversation lost its oldest turns without asking for it.
    if request.truncation in (None, "auto"):
        then.truncate = "oldest" if request.prompt is None else "error"
    if request.history:  # System text was written on the first turn only.
        then.system = request.system if (request.system or "") in request.history else None
    if request.choices:  # A choice was generated token by token, under a grammar.
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in request.choices)
        then.choices, then.grammar = None, f"start: CHOICE\nCHOICE: {options}"
    # The default filters applied at any temperature.
    then.top_k = int(defaults.usual["top_k"]) if request.top_k is None else request.top_k
    then.top_p = defaults.usual["top_p"] if request.top_p is None else request.top_p
    return then
