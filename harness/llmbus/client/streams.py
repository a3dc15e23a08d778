"""The streams that `stream()` of either client returns, and functions on a request's events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from llmbus.protocol import Chunk, LlmbusError, Reply, RequestError

T = TypeVar("T")


class BlockingRun(Protocol):
    """Runs a coroutine on the client's event loop, and blocks until it has its result."""

    def __call__(self, work: Coroutine[Any, Any, T], /) -> T: ...


def succeeded(reply: Reply) -> Reply:
    """Returns the reply, or raises its error as a RequestError."""
    if reply.error:
        raise RequestError(reply.error.code, reply.error.message)
    return reply


async def final_reply(events: AsyncGenerator[Chunk | Reply]) -> Reply:
    """Reads a request's events to their end, and returns the reply."""
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Reply):
                return event
    raise AssertionError("every request ends in a reply")


async def _with_chunks(events: AsyncGenerator[Chunk | Reply]) -> AsyncGenerator[Chunk | Reply]:
    """Yields the events, and makes up chunks for a reply that comes without any.

    That happens when the id was first sent without streaming, and its stored reply is read again.
    """
    is_first = True
    async with aclosing(events):
        async for event in events:
            if is_first and isinstance(event, Reply):
                for chunk in chunks_of(event):
                    yield chunk
            is_first = False
            yield event


def chunks_of(reply: Reply) -> list[Chunk]:
    """Returns the chunks that a stream of this reply could have had."""
    pieces: list[Chunk] = []
    thought = reply.usage.reasoning_tokens if reply.usage and not reply.outputs else 0
    for number, output in enumerate(reply.outputs or [reply]):
        piece = partial(Chunk, id=reply.id, index=number if reply.outputs else None)
        if output.reasoning:
            pieces.append(piece(delta="", reasoning=output.reasoning, seq=len(pieces)))
        if output.text:
            scores = output.logprobs and output.logprobs[thought:]
            pieces.append(piece(delta=output.text, seq=len(pieces), logprobs=scores))
    return pieces


class AsyncStream:
    """A reply as it is being written. Iterating over it yields pieces of text.

    The request is sent on first use, and is cancelled if the reader leaves early.
    """

    def __init__(self, request_id: str, events: AsyncGenerator[Chunk | Reply]) -> None:
        self.id = request_id
        self._events = _with_chunks(events)
        self._reading = asyncio.Lock()  # after Ctrl-C, a close can overtake the read it stopped
        self._reply: Reply | None = None
        self._on_reply: Callable[[Reply], object] | None = None

    @property
    def reply(self) -> Reply:
        """The final message, once the stream has ended."""
        if self._reply is None:
            raise LlmbusError("the stream has no reply until it has been read to its end")
        return self._reply

    async def __aiter__(self) -> AsyncIterator[str]:
        async with aclosing(self.chunks()) as chunks:
            async for chunk in chunks:
                if chunk.delta and not chunk.index:
                    yield chunk.delta

    async def chunks(self) -> AsyncGenerator[Chunk]:
        """Yields the chunks of all `n` outputs, each with its `index`, and of their reasoning."""
        async with self:
            while chunk := await self._next():
                yield chunk

    async def aclose(self) -> None:
        async with self._reading:
            await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _next(self) -> Chunk | None:
        async with self._reading:
            event = await anext(self._events, None)
        if not isinstance(event, Reply):
            return event
        await self.aclose()
        self._reply = succeeded(event)
        if self._on_reply:
            self._on_reply(event)
        return None


class Stream:
    """The blocking form of `AsyncStream`."""

    def __init__(self, inner: AsyncStream, run: BlockingRun) -> None:
        self.id = inner.id
        self._inner = inner
        self._run = run

    @property
    def reply(self) -> Reply:
        return self._inner.reply

    def __iter__(self) -> Iterator[str]:
        return (chunk.delta for chunk in self.chunks() if chunk.delta and not chunk.index)

    def chunks(self) -> Iterator[Chunk]:
        with self:
            while chunk := self._run(self._inner._next()):
                yield chunk

    def close(self) -> None:
        with suppress(LlmbusError):  # a closed client has cancelled it already
            self._run(self._inner.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
