"""Writes a handler's events as server-sent events, for every route that streams."""

import asyncio
import contextlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llmbus.client import LlmbusError
from llmbus.gateway.bodies import Json
from llmbus.gateway.caller import Events
from llmbus.gateway.errors import ApiError, as_api_error, encode, error_formatter

# After this much silence, a keep-alive is sent, with the headers if they have not gone yet.
QUIET_SECONDS = 3.0
_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_NAMING = "/v1/responses", "/v1/messages"  # These name each event, and need no `[DONE]`.


class EventStream(Response):
    """A streamed response that holds its headers back until the first event or keep-alive.

    An error before then is raised, so that it gets its own HTTP status. A later one is an event.
    """

    media_type = "text/event-stream"

    def __init__(self, events: Events, path: str) -> None:
        self.status_code = 200
        self.init_headers(_HEADERS)
        self._events = events
        self._path = path
        self._has_begun = False
        self._is_quiet = True
        self._sending = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeper = asyncio.create_task(self._keep_alive(send))
        failure = None
        try:
            async with contextlib.aclosing(self._events):
                async for event in self._events:
                    await self._write(send, _line(event, self._path))
        except LlmbusError as error:
            if not self._has_begun:
                raise
            failure = as_api_error(error)
        finally:
            keeper.cancel()
        await self._write(send, last_lines(self._path, failure), more=False)

    async def _keep_alive(self, send: Send) -> None:
        """Writes a comment when the stream is quiet, since proxies drop it after a minute."""
        while True:
            await asyncio.sleep(QUIET_SECONDS)
            if self._is_quiet:
                await self._write(send, b": keep-alive\n\n")
            self._is_quiet = True

    async def _write(self, send: Send, data: bytes, *, more: bool = True) -> None:
        self._is_quiet = False
        async with self._sending:
            if not self._has_begun:
                self._has_begun = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
            await send({"type": "http.response.body", "body": data, "more_body": more})


def last_lines(path: str, failure: ApiError | None) -> bytes:
    """Returns what ends a stream of the API at `path`, with the event for any failure."""
    error = _line({"type": "error"} | error_formatter(path)(failure), path) if failure else b""
    return error if path.startswith(_NAMING) else error + b"data: [DONE]\n\n"


def _line(event: Json, path: str) -> bytes:
    name = b"event: %b\n" % event["type"].encode() if path.startswith(_NAMING) else b""
    return b"%bdata: %b\n\n" % (name, encode(event))
