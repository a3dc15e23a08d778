"""`Client`, for code that blocks. It runs an `AsyncClient` on an event loop in its own thread."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Coroutine, Generator, Iterable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from llmbus.client.asynchronous import DEFAULT_TIMEOUT, AsyncClient, Item
from llmbus.client.conversations import Conversation
from llmbus.client.options import EmbedOptions, Input, Options, RankOptions
from llmbus.client.status import Status
from llmbus.client.streams import Stream
from llmbus.concurrency import LOOK_AHEAD
from llmbus.protocol import LlmbusError, Reply
from llmbus.protocol.replies import Score

T = TypeVar("T")
_CLOSED = "the client is closed"
_WAKE_SECONDS = 0.2  # on Windows, Ctrl-C takes effect only between waits


class _PendingCall(Generic[T]):
    """A call that runs on the client's event loop, for another thread to wait for.

    It is no `concurrent.futures.Future`, since Ctrl-C can land in the Python code of that class's
    lock, and break it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._task: asyncio.Task[T] | None = None
        self._ended = SimpleQueue[asyncio.Task[T]]()

    def follow(self, task: asyncio.Task[T]) -> None:
        self._task = task
        task.add_done_callback(self._ended.put)

    def done(self) -> bool:
        return not self._ended.empty()

    def result(self) -> T:
        ended = None
        try:
            while ended is None:
                with contextlib.suppress(Empty):
                    ended = self._ended.get(timeout=_WAKE_SECONDS)
        except BaseException:  # Ctrl-C
            self.cancel()
            raise
        if ended.cancelled():
            raise LlmbusError(_CLOSED)
        return ended.result()

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # a closed loop has cancelled it already
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())


class _ClientThread:
    """An `AsyncClient`, and the thread that runs its event loop."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self.pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._calls: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._closing = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="llmbus client", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> _PendingCall[T]:
        pending = _PendingCall[T](self._loop)
        with self._closing:
            if self._closed:
                work.close()
                raise LlmbusError(_CLOSED)
            self._loop.call_soon_threadsafe(self._begin, work, pending)
        return pending

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start(work).result()

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        with self._closing:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        # A garbage collection may call this on the client's own thread, which cannot join itself.
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _begin(self, work: Coroutine[Any, Any, T], pending: _PendingCall[T]) -> None:
        task = self._loop.create_task(work)
        self._calls.add(task)
        task.add_done_callback(self._forget)
        pending.follow(task)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._calls.discard(task)
        if not task.cancelled():
            task.exception()  # reading it keeps asyncio from logging it, if its caller has left

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._shut_down())
        self._loop.close()

    async def _shut_down(self) -> None:
        """Cancels the open calls, as if each caller had left, and closes the client."""
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self.client.aclose()


class Client:
    """The blocking client, with the arguments and methods of `AsyncClient`.

    Threads may share it, and it survives a fork.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        password: str | None = None,
        queue: str | None = None,
        channels: tuple[str, str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        wait_for_worker: bool = False,
    ) -> None:
        self._make = partial(
            AsyncClient,
            url,
            password=password,
            queue=queue,
            channels=channels,
            timeout=timeout,
            wait_for_worker=wait_for_worker,
        )
        self._open()

    def ask(self, given: Input | None = None, /, **options: Unpack[Options]) -> Reply:
        """Sends the user's text or a list of messages, and returns the reply."""
        return self._run(self._core.ask(given, **options))

    def stream(self, given: Input | None = None, /, **options: Unpack[Options]) -> Stream:
        """Returns the reply as a stream of text. The request is sent when it is first read."""
        return Stream(self._core.stream(given, **options), self._run)

    def conversation(self, **options: Unpack[Options]) -> Conversation:
        """Returns a conversation that keeps its own history. The options hold for every turn."""
        return Conversation(self, options)

    @overload
    def parse(self, given: Input, shape: type[T], /, **options: Unpack[Options]) -> T: ...
    @overload
    def parse(self, given: Input, shape: object, /, **options: Unpack[Options]) -> Any: ...
    def parse(self, given: Input, shape: object, /, **options: Unpack[Options]) -> Any:
        """Returns the reply as a `shape`, to whose schema the model is constrained.

        `shape` is a pydantic model, a dataclass, another type or a JSON Schema.
        """
        return self._run(self._core.parse(given, shape, **options))

    def score(
        self, given: Input | None, continuations: Sequence[str], /, **options: Unpack[Options]
    ) -> list[Score]:
        """Returns how likely each continuation is as the reply."""
        return self._run(self._core.score(given, continuations, **options))

    def tokenize(self, given: Input | None = None, /, **options: Unpack[Options]) -> Reply:
        """Returns the prompt as the model would get it, in `text`, `tokens` and `count`."""
        return self._run(self._core.tokenize(given, **options))

    def embed(self, texts: str | Sequence[str], /, **options: Unpack[EmbedOptions]) -> Reply:
        """Returns a reply with a vector for each text, in `embeddings`."""
        return self._run(self._core.embed(texts, **options))

    def rerank(
        self, query: str, documents: Sequence[str], /, **options: Unpack[RankOptions]
    ) -> Reply:
        """Returns a reply whose `ranking` has each document's index and score, the best first."""
        return self._run(self._core.rerank(query, documents, **options))

    def classify(
        self, texts: str | Sequence[str | tuple[str, str]], /, **options: Unpack[RankOptions]
    ) -> Reply:
        """Returns a reply with the `labels` of each text or pair, the likeliest first."""
        return self._run(self._core.classify(texts, **options))

    def submit(self, given: Input | None = None, /, **options: Unpack[Options]) -> str:
        """Sends a request, and returns its id for `result`. A queue needs no worker for this."""
        return self._run(self._core.submit(given, **options))

    def result(self, request_id: str, /, *, timeout: float | None = None) -> Reply:
        """Waits for a submitted request. Giving up on it here does not cancel it."""
        return self._run(self._core.result(request_id, timeout=timeout))

    def cancel(self, request_id: str, /) -> None:
        """Ends a request with the finish reason "cancelled", unless it has ended already."""
        self._run(self._core.cancel(request_id))

    def map(
        self, items: Iterable[Item], /, *, concurrency: int = 64, **options: Unpack[Options]
    ) -> Generator[Reply]:
        """Yields a reply for each item, in order. A failed item has `error`, and the rest go on."""
        # `items` is read in the caller's thread: it may block, or be a cursor tied to that thread.
        core = self._core
        self._run(core._check_map(concurrency))
        slots, window = asyncio.Semaphore(concurrency), deque[_PendingCall[Reply]]()

        async def in_turn(item: Item) -> Reply:
            async with slots:
                return await core._answer_item(item, options)

        try:
            for item in items:
                window.append(self._client_thread.start(in_turn(item)))
                while window and (len(window) >= LOOK_AHEAD * concurrency or window[0].done()):
                    yield window.popleft().result()
            while window:
                yield window.popleft().result()
        finally:
            for pending in window:
                pending.cancel()

    def info(self) -> dict[str, Any]:
        """Returns the model, back end, adapters and limits of whichever worker answers."""
        return self._run(self._core.info())

    def status(self) -> Status:
        """Returns the queue's live workers and backlog. It needs no worker."""
        return self._run(self._core.status())

    def oldest_waiting(self) -> float:
        """Returns the age in seconds of the queue's oldest waiting request, or 0 if none waits."""
        return self._run(self._core.oldest_waiting())

    def close(self) -> None:
        self._client_thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        self._client_thread = _ClientThread(self._make())
        weakref.finalize(self, self._client_thread.close)

    @property
    def _core(self) -> AsyncClient:
        if self._client_thread.pid != os.getpid():  # a fork copies no thread
            self._open()
        return self._client_thread.client

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._client_thread.run(work)
