"""Compiles the constraints on a request's answer and tool calls, without delaying other requests.

`worker/generate/plan.py` uses it. A constraint is tried in a child process first
(`trial_process.py`), and is then compiled for the model's vocabulary by `masks.py`.
"""

import asyncio
import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llmbus.cpu_pools import NICENESS, CpuPools, low_priority_pool
from llmbus.engine.jobs import Constraint
from llmbus.grammars.json_schemas import enforceable
from llmbus.grammars.tool_calls import calls_grammar
from llmbus.protocol import ParsedRequest, RequestError
from llmbus.protocol.requests import ConstraintKind, Function
from llmbus.protocol.schemas import Schema
from llmbus.text.prompter import Prompter
from llmbus.tools.processes import ProcessDied, ProcessNotStarted, ProcessPool

MAX_CONSTRAINT_BYTES = 256 << 10
COMPILE_SECONDS = 10  # This is CPU time.
_QUICK_SECONDS = 0.2
_CACHE_SIZE = 64
_NO_ARGUMENTS: Schema = {"properties": {}, "additionalProperties": False}

Warn = Callable[[str], None]
CompileGrammar = Callable[[ConstraintKind, str], Constraint]


class _Tier:
    """A process and a thread for the constraints that compile within `seconds`.

    The process tries each constraint first, since nothing could stop the thread.
    """

    def __init__(self, seconds: float, secret: str | None) -> None:
        self.seconds = seconds
        self.trials = ProcessPool("llmbus.grammars.trial_process", [str(NICENESS)], 1, secret)
        self.thread = low_priority_pool(1)


@dataclass
class _Compilation:
    """One compilation, which all the requests with the same constraint share."""

    task: asyncio.Task[Constraint | RequestError]
    waiting: int = 0


class ConstraintCompiler:
    """Compiles and caches constraints. A slow one moves from the quick tier to the slow tier."""

    def __init__(
        self, secret: str | None, compile_grammar: CompileGrammar, cpu_pools: CpuPools
    ) -> None:
        self._compile_grammar = compile_grammar
        self._cpu_pools = cpu_pools
        self._tiers = [_Tier(seconds, secret) for seconds in (_QUICK_SECONDS, COMPILE_SECONDS)]
        self._cache: OrderedDict[tuple[ConstraintKind, bytes], _Compilation] = OrderedDict()

    async def answer(self, incoming: ParsedRequest, warn: Warn) -> Constraint | None:
        """Compiles the request's `json_schema`, `regex` or `grammar`, if it has one."""
        if not (kind := incoming.request.constraint):
            return None
        value: Any = getattr(incoming.request, kind)

        def write() -> bytes:
            return _as_json(kind, enforceable(value, warn) if kind == "json_schema" else value)

        return await self._get(kind, await self._cpu_pools.run(incoming.size, write))

    async def calls(
        self,
        size: int,
        prompter: Prompter,
        strict: Sequence[Function],
        free: Sequence[Function] = (),
        *,
        several: bool,
        warn: Warn,
    ) -> Constraint:
        """Compiles a grammar for one tool call, or for `several`, in the prompter's dialect.

        The arguments of `strict` functions must fit their schemas, and those of `free` functions
        may be any object. `size` is the request's size in bytes.
        """

        def write() -> bytes:
            schemas = {f.name: enforceable(f.parameters or _NO_ARGUMENTS, warn) for f in strict}
            schemas |= {function.name: {} for function in free}
            dialect, tokens = prompter.calling.dialect, prompter.markup_tokens
            try:
                return _as_json("grammar", calls_grammar(dialect, schemas, tokens, several=several))
            except (TypeError, ValueError, AttributeError) as error:
                problem = f"a tool's parameters are not a JSON Schema ({error})"
                raise RequestError("bad_request", problem) from None

        try:
            return await self._get("grammar", await self._cpu_pools.run(size, write))
        except RequestError as error:
            problem = error.message.replace("grammar ", "a tool's schema ", 1)
            raise RequestError(error.code, problem) from None

    async def close(self) -> None:
        for tier in self._tiers:
            await tier.trials.close()

    async def _get(self, kind: ConstraintKind, written: bytes) -> Constraint:
        key = kind, written
        shared = self._cache.pop(key, None) or _Compilation(
            asyncio.create_task(self._compile(*key))
        )
        self._cache[key] = shared
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)
        shared.waiting += 1
        try:
            result = await asyncio.shield(shared.task)
        except BaseException:
            if shared.waiting == 1:  # No other request is waiting for it.
                shared.task.cancel()
                self._cache.pop(key, None)
            raise
        finally:
            shared.waiting -= 1
        if isinstance(result, RequestError):
            raise RequestError(result.code, result.message)
        return result

    async def _compile(self, kind: ConstraintKind, written: bytes) -> Constraint | RequestError:
        """Returns the constraint or the refusal.

        A refusal is cached too, so a retry costs nothing.
        """
        for tier in self._tiers:
            line = b'{"kind": "%b", "value": %b, "seconds": %f}'
            try:
                answer = await tier.trials.ask(line % (kind.encode(), written, tier.seconds), None)
            # This error is raised, so that it is not cached as the result.
            except ProcessNotStarted:
                problem = "the process that compiles constraints did not start; try again"
                raise RequestError("overloaded", problem) from None
            except ProcessDied:
                continue
            trial = json.loads(answer)
            if "source" not in trial:
                return RequestError(trial["code"], trial["message"])
            try:
                loop, compile_ = asyncio.get_running_loop(), self._compile_grammar
                return await loop.run_in_executor(tier.thread, compile_, kind, trial["source"])
            except RequestError as error:
                return error
        problem = f"{kind} took over {COMPILE_SECONDS} s or 1 GiB to compile; simplify it"
        return RequestError("too_large", problem)


def _as_json(kind: ConstraintKind, value: Any) -> bytes:
    written = json.dumps(value, ensure_ascii=False).encode()
    if len(written) > MAX_CONSTRAINT_BYTES:
        raise RequestError("too_large", f"{kind} is larger than {MAX_CONSTRAINT_BYTES:,} bytes")
    return written
