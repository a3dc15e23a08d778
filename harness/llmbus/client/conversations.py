"""Conversations that keep their own history, which `conversation()` of either client returns.

A turn that fails or is cancelled leaves no trace in the history.
"""

from typing import Any, Protocol, Unpack

import msgspec

from llmbus.client.attachments import ATTACHING_OPTIONS, Blob, with_attachments
from llmbus.client.options import Input, Options, as_messages
from llmbus.client.streams import AsyncStream, Stream
from llmbus.protocol import Reply


class _AsyncClientLike(Protocol):
    async def ask(self, given: Input, /, **options: Unpack[Options]) -> Reply: ...

    def stream(self, given: Input, /, **options: Unpack[Options]) -> AsyncStream: ...


class _ClientLike(Protocol):
    def ask(self, given: Input, /, **options: Unpack[Options]) -> Reply: ...

    def stream(self, given: Input, /, **options: Unpack[Options]) -> Stream: ...


class _History:
    """The messages of a conversation, for both its blocking and its async form."""

    def __init__(self, options: Options) -> None:
        self.messages: list[dict[str, Any]] = []  # plain JSON, which a caller may save or edit
        self._options = options

    def reset(self) -> None:
        self.messages = []

    def _turn(self, given: Input, options: Options) -> tuple[list[Any], Any]:
        """Returns the new messages, with their files inside, and the options that are left."""
        merged = self._options | options
        said = with_attachments(as_messages(given), merged)
        return said, {name: each for name, each in merged.items() if name not in ATTACHING_OPTIONS}

    def _record(self, said: list[Any], reply: Reply) -> Reply:
        """Adds a finished turn to the history, and returns its reply."""
        if reply.finish_reason != "cancelled":
            answer: dict[str, Any] = {"role": "assistant", "content": reply.text}
            if reply.tool_calls:  # the turn is not over, and the model needs its thoughts to go on
                answer["tool_calls"] = reply.tool_calls
                answer |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
            self.messages += msgspec.to_builtins([*said, answer], enc_hook=Blob.as_url)
        return reply

    def _record_at_end(self, said: list[Any], stream: AsyncStream) -> None:
        stream._on_reply = lambda reply: self._record(said, reply)


class AsyncConversation(_History):
    """A conversation through an `AsyncClient`."""

    def __init__(self, client: _AsyncClientLike, options: Options) -> None:
        super().__init__(options)
        self._client = client

    async def ask(self, given: Input, /, **options: Unpack[Options]) -> Reply:
        said, options = self._turn(given, options)
        return self._record(said, await self._client.ask([*self.messages, *said], **options))

    def stream(self, given: Input, /, **options: Unpack[Options]) -> AsyncStream:
        said, options = self._turn(given, options)
        stream = self._client.stream([*self.messages, *said], **options)
        self._record_at_end(said, stream)
        return stream


class Conversation(_History):
    """A conversation through a `Client`."""

    def __init__(self, client: _ClientLike, options: Options) -> None:
        super().__init__(options)
        self._client = client

    def ask(self, given: Input, /, **options: Unpack[Options]) -> Reply:
        said, options = self._turn(given, options)
        return self._record(said, self._client.ask([*self.messages, *said], **options))

    def stream(self, given: Input, /, **options: Unpack[Options]) -> Stream:
        said, options = self._turn(given, options)
        stream = self._client.stream([*self.messages, *said], **options)
        self._record_at_end(said, stream._inner)
        return stream
