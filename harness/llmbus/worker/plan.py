"""Settles everything about a request before any token is generated."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from llmbus.backends.interface import ConstraintKind, Model
from llmbus.engine.jobs import Constraint, Job, Sampling
from llmbus.protocol import Request, RequestError
from llmbus.protocol.requests import Function, Tool
from llmbus.protocol.values import shorten
from llmbus.settings import Settings
from llmbus.text.fitting import Prompt
from llmbus.text.prompter import Prompter, Prompters
from llmbus.tools.plugins import Plugin

COMPILE_SECONDS = 10
_INLINE_BYTES = 4096  # tokenizing this much takes about as long as a trip to another thread
_LARGE_BYTES = 128 << 10
_CONSTRAINTS: tuple[ConstraintKind, ...] = ("json_schema", "regex", "choices", "grammar")
T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    request: Request
    prompter: Prompter
    prompt: Prompt
    job: Job  # for the first turn of the first output; the others are variations of it
    context: int  # for the prompt and all that follows it
    continues_prompt: bool  # false for an encoder-decoder
    end_ids: frozenset[int]  # never text, even when they are not to stop the reply
    stop_words: tuple[str, ...]
    plugins: frozenset[str]
    callers_tools: frozenset[str]
    forced_call: bool


class Planner:
    def __init__(
        self, settings: Settings, model: Model, prompters: Prompters, plugins: Mapping[str, Plugin]
    ) -> None:
        self._settings = settings
        self._model = model
        self._prompters = prompters
        self._plugins = plugins
        # Lanes of their own, so that neither huge texts nor grammars hold up ordinary requests.
        self._usual, self._large = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._compiling = ThreadPoolExecutor(2)

    async def off_loop(self, size: int, work: Callable[[], T]) -> T:
        """Runs work that takes time in proportion to `size` bytes of text."""
        if size <= _INLINE_BYTES:
            return work()
        lane = self._usual if size <= _LARGE_BYTES else self._large
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    async def whole_prompt(self, request: Request, size: int) -> Prompt:
        """However long it is."""
        prompter = self._prompters.choose(request)
        functions = list(self._functions(request, prompter).values())
        return await self.off_loop(size, lambda: prompter.prompt(request, functions, 2**62, 0))

    async def plan(self, request: Request, size: int, serial: str) -> Plan:
        model, prompter = self._model, self._prompters.choose(request)
        sampling = self._sampling(request, serial)
        functions = self._functions(request, prompter)
        forced = self._forced(request, functions, prompter)
        adapter = await model.adapters.get(request.adapter)
        constraint = await self._constraint(request, prompter, forced)

        wanted = request.max_new_tokens or self._settings.max_new_tokens
        kept_free = 0 if model.encoder_decoder else min(wanted, model.context // 4)
        offered = list(functions.values())
        prompt = await self.off_loop(
            size, lambda: prompter.prompt(request, offered, model.context, kept_free)
        )
        if not prompt.ids:
            if not model.tokenizer.eos_ids:
                raise RequestError("bad_request", "the prompt is empty")
            prompt = Prompt("", [min(model.tokenizer.eos_ids)])  # what stands between documents

        end_ids, stop_words = self._stops(request, prompter, constrained=constraint is not None)
        callers = frozenset(tool.function.name for tool in request.tools or ()) & functions.keys()
        job = Job(
            prompt.ids,
            wanted,
            sampling=sampling,
            stop_ids=frozenset() if request.ignore_eos else end_ids,
            priority=request.priority,
            adapter=adapter,
            constraint=constraint,
            logprobs=request.logprobs,
        )
        return Plan(
            request,
            prompter,
            prompt,
            job,
            context=model.context + (len(prompt.ids) if model.encoder_decoder else 0),
            continues_prompt=not model.encoder_decoder,
            end_ids=end_ids,
            stop_words=stop_words,
            plugins=frozenset(functions.keys() - callers),
            callers_tools=frozenset(callers),
            forced_call=bool(forced),
        )

    def _sampling(self, request: Request, serial: str) -> Sampling:
        def setting(name: str) -> Any:
            given = getattr(request, name)
            return getattr(self._settings, name) if given is None else given

        if request.num_beams > 1 and (request.temperature or request.logprobs is not None):
            problem = "beam search does not sample and has no logprobs; leave those fields out"
            raise RequestError("unsupported", problem)
        size = self._model.tokenizer.size
        for key in request.logit_bias or {}:
            if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < size):
                problem = f'logit_bias key "{shorten(key)}" is not a token id from 0 to {size - 1}'
                raise RequestError("bad_request", f'{problem}; "op": "tokenize" gives ids')
        return Sampling(
            temperature=setting("temperature"),
            top_k=max(0, setting("top_k")),
            top_p=setting("top_p"),
            min_p=request.min_p,
            repetition_penalty=setting("repetition_penalty"),
            repetition_in_prompt=not self._model.encoder_decoder,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            seed=derive_seed(self._settings.seed, serial) if request.seed is None else request.seed,
            logit_bias={int(key): bias for key, bias in (request.logit_bias or {}).items()},
        )

    def _functions(self, request: Request, prompter: Prompter) -> dict[str, Function]:
        """The tools on offer. The worker's own are left out where a call could not be made."""
        if request.tool_choice == "none" or request.prompt is not None:
            return {}
        callers = {tool.function.name: tool.function for tool in request.tools or ()}
        constrained = any(getattr(request, kind) is not None for kind in _CONSTRAINTS)
        if callers and constrained:
            problem = 'a constraint leaves no room for tool calls; set "tool_choice": "none"'
            raise RequestError("unsupported", problem)
        if callers and prompter.dialect.name == "moss":
            raise RequestError("unsupported", "the MOSS format knows only its three built-in tools")
        if constrained or request.is_scoring or request.num_beams > 1:
            return {}
        return {name: plugin.function for name, plugin in self._plugins.items()} | callers

    def _forced(
        self, request: Request, functions: dict[str, Function], prompter: Prompter
    ) -> list[Function]:
        choice = request.tool_choice
        if choice in (None, "auto", "none"):
            return []
        if prompter.dialect.name == "moss":
            raise RequestError("unsupported", "tool_choice cannot force a call in the MOSS format")
        name = choice.function.name if isinstance(choice, Tool) else choice
        if choice == "required" and functions:
            return list(functions.values())
        if name not in functions:
            known = ", ".join(functions) or "none are given"
            raise RequestError(
                "bad_request", f'tool_choice "{name}" needs one of the tools: {known}'
            )
        return [functions[name]]

    async def _constraint(
        self, request: Request, prompter: Prompter, forced: list[Function]
    ) -> Constraint | None:
        given = [(k, getattr(request, k)) for k in _CONSTRAINTS if getattr(request, k) is not None]
        if forced:
            given = [("json_schema", prompter.dialect.schema(forced))]
        if not given:
            return None
        loop, began = asyncio.get_running_loop(), asyncio.Event()

        def compile_() -> Constraint:
            loop.call_soon_threadsafe(began.set)
            return self._model.compile(*given[0])

        compiled = loop.run_in_executor(self._compiling, compile_)
        try:
            await began.wait()  # time spent behind other grammars is not this one's fault
            return await asyncio.wait_for(compiled, COMPILE_SECONDS)
        except TimeoutError:
            problem = f"{given[0][0]} took over {COMPILE_SECONDS} s to compile; simplify it"
            raise RequestError("too_large", problem) from None
        finally:
            compiled.cancel()

    def _stops(
        self, request: Request, prompter: Prompter, *, constrained: bool
    ) -> tuple[frozenset[int], tuple[str, ...]]:
        """A template's marker that is one token stops as that token, not wherever it is spelled."""
        controls, markers = prompter.codec.controls, prompter.format.stop_words
        ids = self._model.tokenizer.eos_ids | {controls[m] for m in markers if m in controls}
        words = [request.stop] if isinstance(request.stop, str) else list(request.stop or ())
        if not constrained:  # or they could cut short what the constraint promises
            words += self._settings.stop_words
            words += [m for m in markers if m not in controls and not request.ignore_eos]
        return ids, tuple(words)


def derive_seed(seed: int, name: object) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=7).digest())
