"""Settles everything about a request before any token is generated."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from llmbus.backends.interface import Model
from llmbus.cpu_pools import CpuPools
from llmbus.engine.jobs import Adapter, Constraint, Job, Sampling
from llmbus.grammars.compiling import ConstraintCompiler, Warn
from llmbus.protocol import Incoming, Request, RequestError
from llmbus.protocol.requests import Function
from llmbus.protocol.values import shorten
from llmbus.settings import TextSettings
from llmbus.text.output_parser import Rules
from llmbus.text.prompter import UNLIMITED, Prompter
from llmbus.text.prompters import Prompters
from llmbus.text.truncation import Prompt
from llmbus.tools.plugins import Plugin
from llmbus.worker.generate.offered_tools import OfferedTools, offered_tools
from llmbus.worker.generate.sampling_defaults import SamplingDefaults

_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Plan:
    request: Request
    prompter: Prompter
    prompt: Prompt
    job: Job  # with the answer's constraint; every job of the request is a variation of it
    context: int  # for the prompt and all that follows it
    continues_prompt: bool  # false for an encoder-decoder
    end_ids: frozenset[int]  # never text, even when they are not to stop the reply
    rules: Rules
    reasoning_budget: int | None
    functions: list[Function]
    plugins: frozenset[str]
    callers_tools: frozenset[str]
    forced_call: Constraint | None  # for the first turn
    strict_calls: Constraint | None  # for any that the model chooses to make
    salt: str
    warnings: list[str]


class Planner:
    def __init__(
        self,
        settings: TextSettings,
        model: Model,
        prompters: Prompters,
        plugins: Mapping[str, Plugin],
        lanes: CpuPools,
        constrainer: ConstraintCompiler,
    ) -> None:
        self._settings = settings
        self._model = model
        self._prompters = prompters
        self._plugins = plugins
        self._lanes = lanes
        self._constrainer = constrainer
        thinks = prompters.messages.format.thinking is not None
        self._defaults = SamplingDefaults(settings, model.generation_config, thinks=thinks)

    async def whole_prompt(self, request: Request, size: int) -> Prompt:
        """However long it is."""
        prompter = await self._prompter(request, size)
        offer = offered_tools(request, self._plugins, prompter.calling.dialect)
        offered = list(offer.functions.values())
        return await self._lanes.run(size, lambda: prompter.prompt(request, offered, UNLIMITED, 0))

    async def plan(
        self, incoming: Incoming, adapter: Adapter | None, *, serial: str, salt: str
    ) -> Plan:
        """Plans one request. `serial` and `salt` come from its `Delivery`."""
        request, size, model = incoming.request, incoming.size, self._model
        prompter = await self._prompter(request, size)
        sampling = self._sampling(request, serial)
        offer = offered_tools(request, self._plugins, prompter.calling.dialect)

        warnings: list[str] = []
        warn, forced = warnings.append, None
        constraint = await self._constrainer.answer(incoming, warn)
        if offer.forced:
            forced = await self._constrainer.calls(
                size, prompter, offer.forced, several=False, warn=warn
            )
        strict = await self._strict_calls(incoming, prompter, offer, warn)

        wanted = request.max_new_tokens or self._settings.max_new_tokens
        kept_free = 0 if model.encoder_decoder else min(wanted, model.context // 4)
        offered = list(offer.functions.values())
        prompt = await self._lanes.run(
            size, lambda: prompter.prompt(request, offered, model.context, kept_free)
        )
        if not prompt.ids:
            if not model.tokenizer.eos_ids:
                raise RequestError("bad_request", "the prompt is empty")
            prompt = Prompt("", [min(model.tokenizer.eos_ids)])  # what stands between documents

        end_ids, stop_words = self._stops(request, prompter)
        # Inline thinking would spoil the text that a constraint promises, so there is none.
        inline, bound = self._settings.reasoning == "inline", bool(request.has_fixed_form or forced)
        thinks = request.reasoning_effort != "none" and not (inline and bound)
        rules = Rules(
            stop_words,
            prompter.format.thinking,
            inline=inline and not bound,
            dialect=prompter.calling.dialect if offered else None,
            schemas={function.name: function.parameters or {} for function in offered},
        )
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
            reasoning_budget=request.reasoning_budget if thinks else 0,
            functions=offered,
            plugins=frozenset(offer.functions.keys() - offer.callers),
            callers_tools=offer.callers,
            forced_call=forced,
            strict_calls=strict,
            salt=salt,
            warnings=list(dict.fromkeys(warnings))[:_MOST_WARNINGS],
        )

    async def _prompter(self, request: Request, size: int) -> Prompter:
        if not request.chat_template_kwargs:
            return self._prompters.choose(request)
        return await self._lanes.run(size, lambda: self._prompters.choose(request))

    async def _strict_calls(
        self, incoming: Incoming, prompter: Prompter, offer: OfferedTools, warn: Warn
    ) -> Constraint | None:
        """Beside a constrained answer every call is held to its schema, if that can be done."""
        request, size = incoming.request, incoming.size
        functions = list(offer.functions.values())
        if offer.forced and offer.forced[0].name in offer.callers:
            return None  # that call ends the request
        strict = [function for function in functions if function.strict]
        free = [function for function in functions if not function.strict]
        if request.has_fixed_form and free:
            try:
                return await self._constrainer.calls(
                    size, prompter, functions, several=True, warn=warn
                )
            except RequestError as error:
                if error.code == "overloaded":  # which says nothing about the schemas
                    raise
                warn(f"only strict tools are held to their schemas: {error}")
        elif not strict:
            return None
        return await self._constrainer.calls(size, prompter, strict, free, several=True, warn=warn)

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
        """A template's marker that is one token stops as that token, not wherever it is spelled."""
        controls, markers = prompter.codec.controls, prompter.format.stop_words
        ids = prompter.eos_ids | {controls[m] for m in markers if m in controls}
        words = [request.stop] if isinstance(request.stop, str) else list(request.stop or ())
        if not request.has_fixed_form:  # or they could cut short what it promises
            words += self._settings.stop_words
            words += [m for m in markers if m not in controls and not request.ignore_eos]
        return ids, tuple(words)


def derive_seed(seed: int, name: object) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest())
