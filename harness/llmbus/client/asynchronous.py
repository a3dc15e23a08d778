"""`AsyncClient`, which implements every call of the client.

`Client` (blocking.py) wraps it, and `RawClient` (raw.py) extends it for gateways and batches. It
reaches Redis through a link (links.py).
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from llmbus.client.address import default_url
from llmbus.client.conversations import AsyncConversation
from llmbus.client.forgetting import BackgroundForgetter
from llmbus.client.links import ChannelLink, Event, Link, QueueLink
from llmbus.client.options import (
    EmbedOptions,
    Input,
    Options,
    PreparedRequest,
    RankOptions,
    prepare,
)
from llmbus.client.shapes import as_floats, parse_reply, schema_of
from llmbus.client.status import Status
from llmbus.client.streams import AsyncStream, final_reply, succeeded
from llmbus.concurrency import in_order
from llmbus.protocol import LlmbusError, Reply, RequestError
from llmbus.protocol.replies import Failure, Score
from llmbus.settings import DEFAULT_QUEUE, from_environment

DEFAULT_TIMEOUT = 600.0

Item = Input | Mapping[str, Any]  # an item of `map` is an input, or the fields of a request
T = TypeVar("T")


class AsyncClient:
    """The client for asyncio.

    It connects on first use. It serves one event loop at a time, and connects again in each later
    one.

    `url`, `password` and `queue` default to LLMBUS_REDIS_URL, LLMBUS_REDIS_PASSWORD and
    LLMBUS_QUEUE. With no URL at all, it finds a running `llmbus up`, or else tries localhost.
    `channels`, a worker's `(redis_in, redis_out)`, chooses pub/sub in place of the queue. With
    `wait_for_worker`, a request waits in a queue that no worker serves yet, instead of raising
    `NoWorkerError`.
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
        if channels and (queue or wait_for_worker):
            raise LlmbusError("channels go with neither queue nor wait_for_worker")
        url = url or default_url()
        queue = queue or from_environment("QUEUE") or DEFAULT_QUEUE
        password = password or from_environment("REDIS_PASSWORD")
        self._address: dict[str, str] = {}  # the fields that the link needs in every request
        self._new_link: Callable[[], Link] = partial(QueueLink, url, password, queue)
        if channels:
            reply_to = self._address["reply_to"] = f"{channels[1]}:{secrets.token_hex(12)}"
            self._new_link = partial(ChannelLink, url, password, channels[0], reply_to, queue)
        self._latest_link: Link = self._new_link()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timeout = timeout
        self._needs_worker = not wait_for_worker
        self._open: set[str] = set()  # the ids made up here, whose replies nobody else can collect
        self._to_forget = BackgroundForgetter(self._latest_link.forget)

    async def ask(self, given: Input | None = None, /, **options: Unpack[Options]) -> Reply:
        """Sends the user's text or a list of messages, and returns the reply."""
        return await self._ask(given, _with_history(given, options))

    def stream(self, given: Input | None = None, /, **options: Unpack[Options]) -> AsyncStream:
        """Returns the reply as a stream of text. The request is sent when it is first read."""
        request = self._prepare(given, {**_with_history(given, options), "stream": True})
        return AsyncStream(request.id, self._exchange(request))

    def conversation(self, **options: Unpack[Options]) -> AsyncConversation:
        """Returns a conversation that keeps its own history. The options hold for every turn."""
        return AsyncConversation(self, options)

    @overload
    async def parse(self, given: Input, shape: type[T], /, **options: Unpack[Options]) -> T: ...
    @overload
    async def parse(self, given: Input, shape: object, /, **options: Unpack[Options]) -> Any: ...
    async def parse(self, given: Input, shape: object, /, **options: Unpack[Options]) -> Any:
        """Returns the reply as a `shape`, to whose schema the model is constrained.

        `shape` is a pydantic model, a dataclass, another type or a JSON Schema.
        """
        reply = await self._ask(given, {**options, "json_schema": schema_of(shape)})
        return parse_reply(reply, shape)

    async def score(
        self, given: Input | None, continuations: Sequence[str], /, **options: Unpack[Options]
    ) -> list[Score]:
        """Returns how likely each continuation is as the reply."""
        return (await self._ask(given, {**options, "score": continuations})).scores or []

    async def tokenize(self, given: Input | None = None, /, **options: Unpack[Options]) -> Reply:
        """Returns the prompt as the model would get it, in `text`, `tokens` and `count`."""
        return await self._ask(given, {**options, "op": "tokenize"})

    async def embed(self, texts: str | Sequence[str], /, **options: Unpack[EmbedOptions]) -> Reply:
        """Returns a reply with a vector for each text, in `embeddings`."""
        asked = options.get("encoding_format")
        # As base64, the vectors are a quarter of the size.
        fields = {"op": "embed", "input": texts, "encoding_format": asked or "base64"}
        reply = await self._ask(None, {**options, **fields})
        if reply.embeddings and not asked:
            reply.embeddings = list(map(as_floats, reply.embeddings))
        return reply

    async def rerank(
        self, query: str, documents: Sequence[str], /, **options: Unpack[RankOptions]
    ) -> Reply:
        """Returns a reply whose `ranking` has each document's index and score, the best first."""
        fields = {"op": "rerank", "query": query, "documents": documents}
        return await self._ask(None, {**options, **fields})

    async def classify(
        self, texts: str | Sequence[str | tuple[str, str]], /, **options: Unpack[RankOptions]
    ) -> Reply:
        """Returns a reply with the `labels` of each text or pair, the likeliest first."""
        return await self._ask(None, {**options, "op": "classify", "input": texts})

    async def submit(self, given: Input | None = None, /, **options: Unpack[Options]) -> str:
        """Sends a request, and returns its id for `result`. A queue needs no worker for this."""
        request = self._prepare(given, {"timeout": None, **options})
        await self._send(request)
        return request.id

    async def result(self, request_id: str, /, *, timeout: float | None = None) -> Reply:
        """Waits for a submitted request. Giving up on it here does not cancel it."""
        await self._link.check(needs_worker=False)
        async with _within(self._timeout if timeout is None else timeout, "no reply"):
            return succeeded(await final_reply(self._link.follow(request_id, None)))

    async def cancel(self, request_id: str, /) -> None:
        """Ends a request with the finish reason "cancelled", unless it has ended already."""
        await self._link.cancel(request_id)

    async def map(
        self, items: Iterable[Item], /, *, concurrency: int = 64, **options: Unpack[Options]
    ) -> AsyncGenerator[Reply]:
        """Yields a reply for each item, in order. A failed item has `error`, and the rest go on."""
        await self._check_map(concurrency)
        replies = in_order(items, partial(self._answer_item, options=options), concurrency)
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield reply

    async def info(self) -> dict[str, Any]:
        """Returns the model, back end, adapters and limits of whichever worker answers."""
        return (await self._ask(None, {"op": "info"})).info or {}

    async def status(self) -> Status:
        """Returns the queue's live workers and backlog. It needs no worker."""
        return await self._link.status()

    async def oldest_waiting(self) -> float:
        """Returns the age in seconds of the queue's oldest waiting request, or 0 if none waits."""
        return await self._link.oldest_waiting()

    async def aclose(self) -> None:
        """Cancels the open requests that nobody else could collect, and closes the connections."""
        link = self._link
        for request_id in list(self._open):
            self._abandon(request_id)
        await self._to_forget.close()
        await link.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _link(self) -> Link:
        """The link for the running event loop. Connections belong to the loop that made them."""
        loop = asyncio.get_running_loop()
        if self._loop not in (None, loop):
            if self._loop and self._loop.is_running():
                cure = "make one for each thread, or share a Client"
                raise LlmbusError(f"another event loop is using this AsyncClient; {cure}")
            self._latest_link = self._new_link()
            self._to_forget = BackgroundForgetter(self._latest_link.forget)
        self._loop = loop
        return self._latest_link

    def _prepare(self, given: Input | None, fields: Mapping[str, Any]) -> PreparedRequest:
        return prepare(given, {"timeout": self._timeout, **fields, **self._address})

    async def _send(self, request: PreparedRequest) -> None:
        await self._link.check(needs_worker=False)
        async with _within(self._timeout, "Redis did not take the request"):
            await self._link.submit(request)

    async def _ask(self, given: Input | None, fields: Mapping[str, Any]) -> Reply:
        return succeeded(await final_reply(self._exchange(self._prepare(given, fields))))

    async def _check_map(self, concurrency: int) -> None:
        if concurrency < 1:
            raise RequestError("bad_request", f"concurrency must be 1 or more, got {concurrency}")
        await self._link.check(needs_worker=self._needs_worker)

    async def _answer_item(self, item: Item, options: Options) -> Reply:
        """Returns the reply to one item of `map`, with any failure in its `error`."""
        given, fields = (
            (None, {**options, **item}) if isinstance(item, Mapping) else (item, options)
        )
        try:
            # `map` checks for a worker only once, so that a long run outlasts a restart of workers.
            return await final_reply(self._exchange(self._prepare(given, fields), checked=True))
        except RequestError as error:
            failure = Failure(error.code, error.message)
            return Reply(text="", error=failure, metadata=fields.get("metadata"))

    async def _exchange(
        self, request: PreparedRequest, *, checked: bool = False, keep_reply: bool = False
    ) -> AsyncGenerator[Event]:
        """Sends a request and yields its events.

        Nobody can come back for an id that was made up here, so such a request is deleted from
        Redis once its reply is read or its reader leaves. With `keep_reply`, a reply that was read
        stays. `checked` skips the check for a live worker.
        """
        if not checked:
            await self._link.check(needs_worker=self._needs_worker)
        began = asyncio.get_running_loop().time()
        event: Event | None = None
        if not request.named:
            self._open.add(request.id)
        try:
            async with _within(request.timeout, "Redis did not take the request", began):
                await self._link.send(request)
            async with contextlib.aclosing(self._link.follow(request.id, request)) as events:
                while not isinstance(event, Reply):
                    async with _within(request.timeout, "no reply", began):
                        event = await anext(events)
                    if isinstance(event, Reply):
                        (self._open.discard if keep_reply else self._abandon)(request.id)
                    yield event
        finally:
            self._abandon(request.id)

    def _abandon(self, request_id: str) -> None:
        """Has a request forgotten in the background, if its id was made up here."""
        if request_id in self._open:
            self._open.remove(request_id)
            self._to_forget.add(request_id)


def _with_history(given: Input | None, options: Options) -> Mapping[str, Any]:
    """Adds an empty `history` to a first turn, which asks for the history in the reply.

    The user's text may begin a conversation, and the caller needs that history to go on with it.
    """
    is_first_turn = isinstance(given, str) and options.get("history") is None
    return {**options, "history": ""} if is_first_turn else options


@contextlib.asynccontextmanager
async def _within(
    seconds: float | None, problem: str, began: float | None = None
) -> AsyncIterator[None]:
    """Raises a "timeout" RequestError if the block lasts beyond `seconds` after `began`, or now."""
    now = asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout_at(None if seconds is None else (began or now) + seconds):
            yield
    except TimeoutError:
        raise RequestError("timeout", f"{problem} within {seconds:g} s") from None
