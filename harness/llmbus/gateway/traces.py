"""The ASGI middleware that carries a request's `traceparent` on, and makes the gateway's span."""

import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llmbus.gateway.endpoints import ENDPOINTS
from llmbus.tracing import Tracer, trace_id, traceparent_of


class Traces:
    """Leaves in the request's state the `traceparent` that its worker is to get."""

    def __init__(self, app: ASGIApp, tracer: Tracer | None) -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] not in ENDPOINTS:
            return await self._app(scope, receive, send)
        given, state = Headers(scope=scope).get("traceparent"), scope.setdefault("state", {})
        state["traceparent"] = given if trace_id(given) else None
        if not self._tracer:
            return await self._app(scope, receive, send)

        status = 0  # It stays so if the caller leaves before there is an answer.

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        route = scope["path"]
        span = self._tracer.begin(f"POST {route}", state["traceparent"], time.monotonic(), "SERVER")
        state["traceparent"] = traceparent_of(span)
        try:
            return await self._app(scope, receive, watched)
        finally:
            facts = {"http.request.method": "POST", "http.route": route}
            facts |= {"http.response.status_code": status} if status else {}
            self._tracer.end(span, time.monotonic(), facts, str(status) if status >= 500 else None)
