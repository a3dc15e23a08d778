"""The `Caller`s through which the API's handlers answer a batch's lines.

A line's replies stay in Redis until its result is committed, so a takeover computes nothing twice.
"""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import ClassVar

from llmbus.client import Reply
from llmbus.client.links import Event
from llmbus.client.streams import final_reply
from llmbus.gateway.bodies import Json
from llmbus.gateway.caller import Caller
from llmbus.gateway.models import ServedModel
from llmbus.protocol.replies import Usage
from llmbus.protocol.requests import BACKGROUND
from llmbus.retrying import retry


class NoReplyError(Exception):
    """A request has no reply in Redis, and the caller is not allowed to send it."""


class _QueueFullError(Exception):
    """A worker refused the request because too many are waiting."""


@dataclass
class LineRequests:
    """The worker requests that one line made, with what the batch needs of their replies."""

    queues: dict[str, str] = field(default_factory=dict)  # by request id
    usages: dict[str, Usage] = field(default_factory=dict)  # by request id
    vector_spaces: dict[str, str] = field(default_factory=dict)  # by queue


@dataclass(frozen=True)
class LineCaller(Caller):
    """Sends a line's requests at background priority and with no timeout, and notes them."""

    requests: LineRequests

    # Otherwise a line's text would stay in Redis after the batch's files were deleted.
    stores_by_default: ClassVar[bool] = False

    async def events(
        self, model: ServedModel, own: Json, part: str = "", *, kept: bool = False
    ) -> AsyncGenerator[Event]:
        fields = self.fields(model, own, part) | {"priority": BACKGROUND, "timeout": None}
        self.requests.queues[self.id + part] = model.queue
        reply = await self._reply(model, fields)
        if reply.usage:
            self.requests.usages[self.id + part] = reply.usage
        if reply.vector_space:
            self.requests.vector_spaces[model.queue] = reply.vector_space
        yield reply

    async def release(self, model: ServedModel) -> None:
        """Does nothing: the runner deletes the reply once the line's result is committed."""

    async def _reply(self, model: ServedModel, fields: Json) -> Reply:
        """Sends the request until the queue has room for it, so that a full queue fails no line.

        Once a refusal has been deleted, the same id can be sent again.
        """

        async def attempt(refusals: int) -> Reply:
            # Where a worker does the deleting, a request that came first would be erased with it.
            match await model.client.so_far(fields["id"]) if refusals else []:
                case [Reply() as old] if _is_refusal(old):
                    raise _QueueFullError
            if _is_refusal(reply := await final_reply(model.client.exchange(fields, kept=True))):
                await model.client.forget(fields["id"])
                raise _QueueFullError
            return reply

        return await retry(attempt, lambda error: isinstance(error, _QueueFullError), longest=2)


class ReadOnlyCaller(LineCaller):
    """Sends nothing, and only reads the replies that Redis has.

    It serves a batch that is ending.
    """

    async def _reply(self, model: ServedModel, fields: Json) -> Reply:
        match await model.client.so_far(fields["id"]):
            case [*_, Reply() as reply] if not _is_refusal(reply):
                return reply
        raise NoReplyError


def _is_refusal(reply: Reply) -> bool:
    return reply.error is not None and reply.error.code == "overloaded"
