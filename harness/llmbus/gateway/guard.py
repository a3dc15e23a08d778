"""The ASGI middleware in front of every route: access control, limits and disconnects.

It decides who is served, and ends a request whose caller has gone or has stopped reading.
"""

import asyncio
import hmac
import ipaddress
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmbus.client.asynchronous import DEFAULT_TIMEOUT
from llmbus.gateway.batches.files import MAX_FILE_BYTES
from llmbus.gateway.bodies import CHAT_PATHS, MAX_CHAT_BYTES
from llmbus.gateway.errors import ApiError
from llmbus.gateway.sse import last_lines
from llmbus.protocol.requests import MAX_MESSAGE_BYTES
from llmbus.protocol.values import shorten

_OPEN_PATHS = ("/", "/health")  # These need no key, since they hold nothing private.
# `/metrics` may exceed `max_requests` by this many, since metrics matter most under full load.
_SPARE_FOR_METRICS = 16
_MAX_LARGE_BYTES = 512 << 20
_UPLOAD_SECONDS, _FILE_SECONDS = 60, 1800
_STUCK_SECONDS = 1  # Once the timeout has passed, a write may block for this long.


@dataclass(frozen=True)
class AccessRules:
    """Who may use the gateway, how many requests may be open, and for how many seconds."""

    api_key: str | None = None
    max_requests: int = 1000
    timeout: float = DEFAULT_TIMEOUT
    hosts: frozenset[str] = frozenset()  # These names are served without a key, besides localhost.


class Guard:
    def __init__(self, app: ASGIApp, rules: AccessRules) -> None:
        self._app = app
        self._rules = rules
        self._open_requests = self._large_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        self._open_requests += 1
        try:
            self._admit(Headers(scope=scope), scope["path"])
            # An upload is too large to buffer, so its handler reads it as it comes.
            if (scope["method"], scope["path"]) == ("POST", "/v1/files"):
                await self._app(scope, _limited(receive, MAX_FILE_BYTES, _FILE_SECONDS), send)
            else:
                async with self._body(scope, receive) as body:
                    await self._serve(scope, body, receive, send)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
        finally:
            self._open_requests -= 1
        return None

    @asynccontextmanager
    async def _body(self, scope: Scope, receive: Receive) -> AsyncIterator[bytes]:
        """Reads the body. Large ones share a budget for as long as their requests last."""
        most = MAX_CHAT_BYTES if scope["path"].startswith(CHAT_PATHS) else MAX_MESSAGE_BYTES
        declared = Headers(scope=scope).get("content-length", "")
        is_number = declared.isascii() and declared.isdecimal() and len(declared) < 20
        pieces, size, reserved = [], 0, 0
        try:
            async for piece in Request(scope, _limited(receive, most, _UPLOAD_SECONDS)).stream():
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_MESSAGE_BYTES and not reserved:
                    reserved = min(int(declared), most) if is_number else most
                    self._large_bytes += reserved
                    if self._large_bytes > _MAX_LARGE_BYTES:
                        problem = "too many large requests are open; try again"
                        raise ApiError(429, "overloaded", problem)
            body = b"".join(pieces)
            pieces.clear()
            yield body
        finally:
            self._large_bytes -= reserved

    def _admit(self, headers: Headers, path: str) -> None:
        """Raises unless the request may be served.

        With an API key, only the key counts. Without one, the Origin and Host headers are checked,
        so that a page of another site cannot use the gateway through a visitor's browser.
        """
        rules, host = self._rules, headers.get("host", "localhost")
        if rules.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            given = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            wanted = rules.api_key.encode()
            if not any(hmac.compare_digest(k.strip().encode("latin-1"), wanted) for k in given):
                problem = "the API key is missing or wrong; send Authorization: Bearer KEY"
                raise ApiError(401, "invalid_api_key", problem)
        elif headers.get("origin", f"://{host}").partition("://")[2] != host:
            raise ApiError(403, "forbidden", "pages of other sites may not use this gateway")
        elif not _is_allowed_host(name := _host_name(host), rules.hosts):
            problem = f'without a key, this gateway does not answer to "{shorten(name)}"'
            cure = "start it with LLMBUS_API_KEY, or give --allow-host that name"
            raise ApiError(403, "forbidden", f"{problem}; {cure}")
        if self._open_requests > rules.max_requests + (
            _SPARE_FOR_METRICS if path == "/metrics" else 0
        ):
            raise ApiError(429, "overloaded", "too many requests are open; try again later")

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Runs the handler, and cancels it when the connection closes or stays blocked.

        Cancelling the handler also cancels the model's work.
        """
        unread: list[Message] = [{"type": "http.request", "body": body}]
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._rules.timeout
        sending_since: float | None = None
        headers: Headers | None = None  # those of the response, once it has begun

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def watched(message: Message) -> None:
            nonlocal sending_since, headers
            headers = Headers(raw=message["headers"]) if "headers" in message else headers
            sending_since = loop.time()
            await send(message)  # This blocks while the caller does not read.
            sending_since = None

        def is_stuck() -> bool:
            return sending_since is not None and loop.time() - sending_since >= _STUCK_SECONDS

        handler = asyncio.ensure_future(self._app(scope, replay, watched))
        closed = asyncio.ensure_future(receive())
        try:
            while not (handler.done() or closed.done() or is_stuck()):
                seconds = max(deadline - loop.time(), _STUCK_SECONDS)
                either = [handler, closed]
                await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # The server is stopping, and has waited long enough.
            handler.cancel()
            stopping = ApiError(503, "stopping", "the gateway is stopping; try again")
            if headers is None:
                raise stopping from None
            if not sending_since and "event-stream" in headers.get("content-type", ""):
                end = last_lines(scope["path"], stopping)
                await send({"type": "http.response.body", "body": end})
        finally:
            closed.cancel()
            handler.cancel()
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()


def _limited(receive: Receive, most_bytes: int, seconds: int) -> Receive:
    """Wraps `receive` so that it refuses a body that is too large or comes too slowly."""
    deadline, size = asyncio.get_running_loop().time() + seconds, 0

    async def within_limits() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise ApiError(408, "timeout", f"the body took over {seconds} s to come") from None
        if message["type"] == "http.disconnect":
            raise ApiError(400, "bad_request", "the connection closed before the body had come")
        if (size := size + len(message.get("body", b""))) > most_bytes:
            raise ApiError(413, "too_large", f"the body is over {most_bytes:,} bytes; send less")
        return message

    return within_limits


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _is_allowed_host(name: str, allowed: frozenset[str]) -> bool:
    """Returns whether a Host header's name is served without an API key.

    This guards against DNS rebinding: a site can point its own name at the gateway, and its pages
    would then count as the gateway's own. It cannot do that with an IP address, which is what
    probes and scrapes use.
    """
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in allowed or name.rpartition(".")[2] == "localhost"
    return True
