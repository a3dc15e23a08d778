"""Compiles what a request's answer and calls are held to, at no other request's cost."""

import asyncio
import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llmbus.cpu_pools import NICENESS, CpuPools, background
from llmbus.engine.jobs import Constraint
from llmbus.grammars.json_schemas import enforceable
from llmbus.grammars.tool_calls import calls_grammar
from llmbus.protocol import Incoming, RequestError
from llmbus.protocol.requests import ConstraintKind, Function
from llmbus.protocol.schemas import Schema
from llmbus.text.prompter import Prompter
from llmbus.tools.processes import Died, NotStarted, Processes

MAX_CONSTRAINT_BYTES = 256 << 10
COMPILE_SECONDS = 10  # of processor time
_QUICK_SECONDS = 0.2
_CACHED = 64
_NO_ARGUMENTS: Schema = {"properties": {}, "additionalProperties": False}

Warn = Callable[[str], None]
CompileGrammar = Callable[[ConstraintKind, str], Constraint]


class _Lane:
    """A process tries each constraint first, since nothing could stop the thread."""

    def __init__(self, seconds: float, secret: str | None) -> None:
        self.seconds = seconds
        self.trials = Processes("llmbus.grammars.trial_process", [str(NICENESS)], 1, secret)
        self.thread = background(1)


@dataclass
class _Shared:
    """One compilation, for all the requests that want it."""

    task: asyncio.Task[Constraint | RequestError]
    waiting: int = 0


class ConstraintCompiler:
    def __init__(
        self, secret: str | None, compile_grammar: CompileGrammar, lanes: CpuPools
    ) -> None:
        self._compile_grammar = compile_grammar
        self._lanes = lanes
        self._compiling = [_Lane(seconds, secret) for seconds in (_QUICK_SECONDS, COMPILE_SECONDS)]
        self._known: OrderedDict[tuple[ConstraintKind, bytes], _Shared] = OrderedDict()

    async def answer(self, incoming: Incoming, warn: Warn) -> Constraint | None:
        if not (kind := incoming.request.constraint):
            return None
        value: Any = getattr(incoming.request, kind)

        def write() -> bytes:
            return _as_json(kind, enforceable(value, warn) if kind == "json_schema" else value)

        return await self._get(kind, await self._lanes.run(incoming.size, write))

    async def calls(
        self,
        size: int,
        prompter: Prompter,
        held: Sequence[Function],
        free: Sequence[Function] = (),
        *,
        several: bool,
        warn: Warn,
    ) -> Constraint:
        """The arguments of `held` functions fit their schemas, and the others' are any object."""

        def write() -> bytes:
            schemas = {f.name: enforceable(f.parameters or _NO_ARGUMENTS, warn) for f in held}
            schemas |= {function.name: {} for function in free}
            dialect, tokens = prompter.calling.dialect, prompter.markup_tokens
            try:
                return _as_json("grammar", calls_grammar(dialect, schemas, tokens, several=several))
            except (TypeError, ValueError, AttributeError) as error:
                problem = f"a tool's parameters are not a JSON Schema ({error})"
                raise RequestError("bad_request", problem) from None

        try:
            return await self._get("grammar", await self._lanes.run(size, write))
        except RequestError as error:
            problem = error.message.replace("grammar ", "a tool's schema ", 1)
            raise RequestError(error.code, problem) from None

    async def close(self) -> None:
        for lane in self._compiling:
            await lane.trials.close()

    async def _get(self, kind: ConstraintKind, written: bytes) -> Constraint:
        key = kind, written
        shared = self._known.pop(key, None) or _Shared(asyncio.create_task(self._compile(*key)))
        self._known[key] = shared
        if len(self._known) > _CACHED:
            self._known.popitem(last=False)
        shared.waiting += 1
        try:
            result = await asyncio.shield(shared.task)
        except BaseException:
            if shared.waiting == 1:  # nobody wants it any more
                shared.task.cancel()
                self._known.pop(key, None)
            raise
        finally:
            shared.waiting -= 1
        if isinstance(result, RequestError):
            raise RequestError(result.code, result.message)
        return result

    async def _compile(self, kind: ConstraintKind, written: bytes) -> Constraint | RequestError:
        """A refusal is a result too, so that sending it again costs nothing."""
        for lane in self._compiling:
            line = b'{"kind": "%b", "value": %b, "seconds": %f}'
            try:
                answer = await lane.trials.ask(line % (kind.encode(), written, lane.seconds), None)
            except NotStarted:  # raised, so that it is not kept as the constraint's result
                problem = "the process that compiles constraints did not start; try again"
                raise RequestError("overloaded", problem) from None
            except Died:
                continue
            trial = json.loads(answer)
            if "source" not in trial:
                return RequestError(trial["code"], trial["message"])
            try:
                loop, compile_ = asyncio.get_running_loop(), self._compile_grammar
                return await loop.run_in_executor(lane.thread, compile_, kind, trial["source"])
            except RequestError as error:
                return error
        problem = f"{kind} took over {COMPILE_SECONDS} s or 1 GiB to compile; simplify it"
        return RequestError("too_large", problem)


def _as_json(kind: ConstraintKind, value: Any) -> bytes:
    written = json.dumps(value, ensure_ascii=False).encode()
    if len(written) > MAX_CONSTRAINT_BYTES:
        raise RequestError("too_large", f"{kind} is larger than {MAX_CONSTRAINT_BYTES:,} bytes")
    return written
