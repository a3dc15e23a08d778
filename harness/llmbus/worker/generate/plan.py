"""Settles everything about a request before any token is generated.

`tasks.py` asks the `Planner` for a `Plan`, which the rest of this package only reads.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from llmbus.backends.interface import Model
from llmbus.cpu_pools import CpuPools
from llmbus.engine.jobs import Adapter, Constraint, Job, Sampling
from llmbus.grammars.compiling import ConstraintCompiler, Warn
from llmbus.media.pictures import Picture
from llmbus.protocol import ParsedRequest, Request, RequestError
from llmbus.protocol.requests import NO_LIMIT, Function, Tool
from llmbus.protocol.values import shorten
from llmbus.settings import TextSettings
from llmbus.text.compat.moss import MOSS
from llmbus.text.dialects.dialect import Dialect
from llmbus.text.output_parser import ParserRules
from llmbus.text.prompter import UNLIMITED, Prompter
from llmbus.text.prompters import Prompters
from llmbus.text.truncation import Prompt
from llmbus.tools.plugins import Plugin
from llmbus.worker.generate.sampling_defaults import SamplingDefaults

_MAX_WARNINGS = 10
Pictures = Mapping[str, Picture]  # These are the pictures that a request names.


@dataclass(frozen=True)
class OfferedTools:
    """The tools that a request offers the model, by name."""

    functions: dict[str, Function]
    callers: frozenset[str]  # The caller runs these. The others are the worker's plugins.
    forced: list[Function]  # The first turn must call one of these, if there are any.


@dataclass(frozen=True)
class Plan:
    """The prompt, sampling, constraints and tools of one request. All its outputs share it."""

    request: Request
    prompter: Prompter
    prompt: Prompt
    # Every job of the request is a variation of this one, which has the answer's constraint.
    job: Job
    context: int  # The prompt and all that follows it may have this many tokens.
    continues_prompt: bool  # This is false for an encoder-decoder.
    end_ids: frozenset[int]  # These tokens never become text, even with `ignore_eos`.
    rules: ParserRules
    reasoning_budget: int | None
    # Each turn begins with thinking, whether or not the model would choose to.
    opens_thinking: bool
    functions: list[Function]
    plugins: frozenset[str]
    callers_tools: frozenset[str]
    forced_call: Constraint | None  # This grammar makes the first turn a call.
    strict_calls: Constraint | None  # This grammar holds any call that the model chooses to make.
    salt: str
    warnings: list[str]


class Planner:
    """Makes the `Plan` of each request for one model."""

    def __init__(
        self,
        settings: TextSettings,
        model: Model,
        prompters: Prompters,
        plugins: Mapping[str, Plugin],
        cpu_pools: CpuPools,
        compiler: ConstraintCompiler,
    ) -> None:
        self._settings = settings
        self._model = model
        self._prompters = prompters
        self._plugins = plugins
        self._cpu_pools = cpu_pools
        self._compiler = compiler
        thinks = prompters.messages.format.thinking is not None
        self._defaults = SamplingDefaults(settings, model.generation_config, thinks=thinks)

    async def whole_prompt(self, incoming: ParsedRequest, pictures: Pictures) -> Prompt:
        """Returns the request's prompt without regard to the context, for the `tokenize` op."""
        request, size = incoming.request, incoming.size
        prompter = (await self._prompter(request, size)).with_pictures(pictures)
        offer = _offered_tools(request, self._plugins, prompter.calling.dialect)
        offered = list(offer.functions.values())
        return await self._cpu_pools.run(
            size, lambda: prompter.prompt(request, offered, UNLIMITED, 0)
        )

    async def plan(
        self,
        incoming: ParsedRequest,
        adapter: Adapter | None,
        pictures: Pictures,
        *,
        serial: str,
        salt: str,
    ) -> Plan:
        """Plans one request. `serial` and `salt` come from its `Delivery`."""
        request, size = incoming.request, incoming.size
        model, settings = self._model, self._settings
        prompter = (await self._prompter(request, size)).with_pictures(pictures)
        sampling = self._sampling(request, serial)
        offer = _offered_tools(request, self._plugins, prompter.calling.dialect)

        warnings: list[str] = []
        warn, forced = warnings.append, None
        constraint = await self._compiler.answer(incoming, warn)
        if offer.forced:
            forced = await self._compiler.calls(
                size, prompter, offer.forced, several=False, warn=warn
            )
        strict = await self._strict_calls(incoming, prompter, offer, warn)

        wanted, expected = self._reply_tokens(request)
        kept_free = 0 if model.encoder_decoder else min(expected, model.context // 4)
        offered = list(offer.functions.values())
        prompt = await self._cpu_pools.run(
            size, lambda: prompter.prompt(request, offered, model.context, kept_free)
        )
        if not prompt.ids:
            if not model.tokenizer.eos_ids:
                raise RequestError("bad_request", "the prompt is empty")
            # In training, an EOS token stood before the start of a document.
            prompt = Prompt("", [min(model.tokenizer.eos_ids)])

        end_ids, stop_words = self._stops(request, prompter)
        # Inline thinking would spoil the text that a constraint promises, so there is none.
        inline, bound = settings.reasoning == "inline", bool(request.has_fixed_form or forced)
        thinks = request.reasoning_effort != "none" and not (inline and bound)
        has_effort = bool(thinks and request.reasoning_effort and prompter.format.thinking)
        opens_thinking = has_effort and await self._cpu_pools.run(size, prompter.is_told_to_think)
        skips_controls = request.skip_special_tokens
        if skips_controls is None:
            skips_controls = not (settings.as_original or inline)
        rules = ParserRules(
            stop_words,
            prompter.format.thinking,
            inline=inline and not bound,
            dialect=prompter.calling.dialect if offered else None,
            schemas={function.name: function.parameters or {} for function in offered},
            bare_openers=prompter.calling.dialect.bare_openers(offer.functions),
            controls=prompter.output_tokens.controls(has_tools=bool(offered)),
            skips_controls=skips_controls,
        )
        budget = request.reasoning_budget if thinks else 0
        job = Job(
            prompt.ids,
            wanted,
            sampling=sampling,
            stop_ids=frozenset() if request.ignore_eos else end_ids,
            priority=request.priority,
            adapter=adapter,
            cache_salt=request.cache_salt,
            constraint=constraint,
            logprobs=request.logprobs,
            request=salt,
            images=prompt.images,
        )
        return Plan(
            request,
            prompter,
            prompt,
            job,
            context=model.context + (len(prompt.ids) if model.encoder_decoder else 0),
            continues_prompt=not model.encoder_decoder,
            end_ids=end_ids,
            rules=rules,
            reasoning_budget=budget,
            opens_thinking=opens_thinking,
            functions=offered,
            plugins=frozenset(offer.functions.keys() - offer.callers),
            callers_tools=offer.callers,
            forced_call=forced,
            strict_calls=strict,
            salt=salt,
            warnings=list(dict.fromkeys(warnings))[:_MAX_WARNINGS],
        )

    def _reply_tokens(self, request: Request) -> tuple[int, int]:
        """Returns the most tokens that the reply may have, and how many to make room for."""
        usual, asked = self._settings.max_new_tokens, request.max_new_tokens
        if asked == NO_LIMIT:
            return usual if "max_new_tokens" in self._settings.given else self._model.context, usual
        return asked or usual, asked or usual

    async def _prompter(self, request: Request, size: int) -> Prompter:
        """Chooses the prompter. Escaping a request's template variables may be slow work."""
        if not request.chat_template_kwargs:
            return self._prompters.choose(request)
        return await self._cpu_pools.run(size, lambda: self._prompters.choose(request))

    async def _strict_calls(
        self, incoming: ParsedRequest, prompter: Prompter, offer: OfferedTools, warn: Warn
    ) -> Constraint | None:
        """Compiles the grammar for the calls that the model chooses to make, if any needs one.

        Strict tools are held to their schemas. If the answer is constrained then all tools are, as
        far as their schemas can be enforced.
        """
        request, size = incoming.request, incoming.size
        functions = list(offer.functions.values())
        if offer.forced and offer.forced[0].name in offer.callers:
            return None  # The forced call ends the request, so no other can follow.
        strict = [function for function in functions if function.strict]
        free = [function for function in functions if not function.strict]
        if request.has_fixed_form and free:
            try:
                return await self._compiler.calls(
                    size, prompter, functions, several=True, warn=warn
                )
            except RequestError as error:
                if error.code == "overloaded":  # This error says nothing about the schemas.
                    raise
                warn(f"only strict tools are held to their schemas: {error}")
        elif not strict:
            return None
        return await self._compiler.calls(size, prompter, strict, free, several=True, warn=warn)

    def _sampling(self, request: Request, serial: str) -> Sampling:
        if request.num_beams > 1 and (request.temperature or request.logprobs is not None):
            problem = "beam search does not sample and has no logprobs; leave those fields out"
            raise RequestError("unsupported", problem)
        size = self._model.tokenizer.size
        for key in request.logit_bias or {}:
            if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < size):
                problem = f'logit_bias key "{shorten(key)}" is not a token id from 0 to {size - 1}'
                raise RequestError("bad_request", f'{problem}; "op": "tokenize" gives ids')
        fields = self._defaults.fill_in(request)
        return Sampling(
            **fields | {"top_k": max(0, fields["top_k"])},
            repetition_in_prompt=not self._model.encoder_decoder,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            seed=derive_seed(self._settings.seed, serial) if request.seed is None else request.seed,
            logit_bias={int(key): bias for key, bias in (request.logit_bias or {}).items()},
            suppressed_ids=self._model.suppressed_ids,
        )

    def _stops(
        self, request: Request, prompter: Prompter
    ) -> tuple[frozenset[int], tuple[str, ...]]:
        """Returns the stop tokens and the stop words of a request.

        A template's end marker that is one token stops the reply only as that token, and not where
        the model spells it out as text. A token that opens a turn stops it too, or the model would
        go on to invent that turn.
        """
        controls, markers = prompter.codec.controls, prompter.format.stop_words
        ids = prompter.eos_ids | {controls[m] for m in markers if m in controls}
        ids |= prompter.output_tokens.turn_openers
        words = request.stop_words
        # The worker's stop words could cut a constrained answer short.
        if not request.has_fixed_form:
            words += self._settings.stop_words
            words += [m for m in markers if m not in controls and not request.ignore_eos]
        return ids, tuple(words)


def derive_seed(seed: int, name: object) -> int:
    """Returns a seed of 56 bits that depends only on `seed` and `name`."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest())


def _offered_tools(
    request: Request, plugins: Mapping[str, Plugin], dialect: Dialect
) -> OfferedTools:
    """Returns the caller's tools, and the worker's plugins if the request can make use of them."""
    if request.tool_choice == "none" or request.prompt is not None:
        callers, functions = {}, {}
    else:
        functions = callers = {tool.function.name: tool.function for tool in request.tools or ()}
        if callers and dialect is MOSS:
            raise RequestError("unsupported", "the MOSS format knows only its three built-in tools")
        if not (request.has_fixed_form or request.is_scoring or request.num_beams > 1):
            functions = {name: plugin.function for name, plugin in plugins.items()} | callers
    return OfferedTools(
        functions, frozenset(callers), _forced_functions(request, functions, callers, dialect)
    )


def _forced_functions(
    request: Request, functions: dict[str, Function], callers: dict[str, Function], dialect: Dialect
) -> list[Function]:
    """Returns the functions of which `tool_choice` demands one, or none if it demands no call."""
    choice = request.tool_choice
    if choice in (None, "auto", "none"):
        return []
    if dialect is MOSS:
        raise RequestError("unsupported", "tool_choice cannot force a call in the MOSS format")
    if choice == "required" and functions:
        return list((callers or functions).values())
    name = choice.function.name if isinstance(choice, Tool) else choice
    if name not in functions:
        known = ", ".join(functions) or "none are given"
        raise RequestError("bad_request", f'tool_choice "{name}" needs one of the tools: {known}')
    return [functions[name]]
