"""Compiles what a request's answer and calls are held to, off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llmbus.backends.interface import Model
from llmbus.engine.jobs import Constraint
from llmbus.protocol import Request, RequestError
from llmbus.protocol.requests import Function
from llmbus.protocol.schemas import Schema, enforceable
from llmbus.text.dialects.grammar import calls_grammar
from llmbus.text.prompter import Prompter

COMPILE_SECONDS = 10
_NO_ARGUMENTS: Schema = {"properties": {}, "additionalProperties": False}

Warn = Callable[[str], None]


class Constrainer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._compiling = ThreadPoolExecutor(2)  # a lane of its own, which holds up no other work

    async def answer(self, request: Request, warn: Warn) -> Constraint | None:
        if not (kind := request.constraint):
            return None
        value: Any = getattr(request, kind)

        def compile_() -> Constraint:
            adapted = enforceable(value, warn) if kind == "json_schema" else value
            return self._model.compile(kind, adapted)

        return await self._in_time(kind, compile_)

    async def calls(
        self,
        prompter: Prompter,
        held: Sequence[Function],
        free: Sequence[Function] = (),
        *,
        several: bool,
        warn: Warn,
    ) -> Constraint:
        """The arguments of `held` functions fit their schemas, and the others' are any object."""

        def compile_() -> Constraint:
            schemas = {f.name: enforceable(f.parameters or _NO_ARGUMENTS, warn) for f in held}
            schemas |= {function.name: {} for function in free}
            dialect, tokens = prompter.calling.dialect, prompter.markup_tokens
            try:
                grammar = calls_grammar(dialect, schemas, tokens, several=several)
                return self._model.compile("grammar", grammar)
            except (TypeError, ValueError, AttributeError) as error:
                problem = f"a tool's parameters are not a JSON Schema ({error})"
                raise RequestError("bad_request", problem) from None
            except RequestError as error:
                problem = error.message.replace("grammar ", "a tool's schema ", 1)
                raise RequestError(error.code, problem) from None

        return await self._in_time("a tool's schema", compile_)

    async def _in_time(self, what: str, compile_: Callable[[], Constraint]) -> Constraint:
        loop, began = asyncio.get_running_loop(), asyncio.Event()

        def begin() -> Constraint:
            loop.call_soon_threadsafe(began.set)
            return compile_()

        compiled = loop.run_in_executor(self._compiling, begin)
        try:
            await began.wait()  # time spent behind other grammars is not this one's fault
            return await asyncio.wait_for(compiled, COMPILE_SECONDS)
        except TimeoutError:
            problem = f"{what} took over {COMPILE_SECONDS} s to compile; simplify it"
            raise RequestError("too_large", problem) from None
        finally:
            compiled.cancel()
