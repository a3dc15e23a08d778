"""The routes."""

import base64
import hashlib
import logging
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from importlib import resources

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import Route

from llmbus.client import AsyncClient, BusError, LlmbusError
from llmbus.gateway import chat, completions, retrieval
from llmbus.gateway.answers import Json
from llmbus.gateway.bodies import read_chat, read_completion
from llmbus.gateway.errors import ApiError, as_api_error, json_response
from llmbus.gateway.guard import Guard, Rules
from llmbus.gateway.metrics import metrics_page
from llmbus.gateway.models import Models

log = logging.getLogger(__name__)


def create_app(
    clients: Mapping[str, AsyncClient], rules: Rules, *, wait_for_worker: bool = False
) -> Starlette:
    """`clients` has one for each queue, by name. The app closes them when it stops."""
    models = Models(clients, wait_for_worker=wait_for_worker)
    started = int(time.time())

    def record(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "llmbus"}

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(record, await models.names()))})

    async def one_model(request: Request) -> Response:
        return json_response(record((await models.find(request.path_params["name"])).name))

    async def chat_completions(request: Request) -> Response:
        asked = read_chat(await request.body())
        route = await models.find(asked.model)
        if asked.stream:
            return await _event_stream(chat.stream(asked, route))
        return json_response(await chat.answer(asked, route))

    async def text_completions(request: Request) -> Response:
        asked = read_completion(await request.body())
        route = await models.find(asked.model)
        if asked.stream:
            return await _event_stream(completions.stream(asked, route))
        return json_response(await completions.answer(asked, route))

    async def embeddings(request: Request) -> Response:
        return json_response(await retrieval.embeddings(await request.body(), models))

    async def rerank(request: Request) -> Response:
        return json_response(await retrieval.rerank(await request.body(), models))

    async def status(_: Request) -> Response:
        return json_response({"queues": await models.statuses()})

    async def metrics(_: Request) -> Response:
        return await metrics_page(clients)

    async def health(_: Request) -> Response:
        return json_response({"status": "ok"})  # a restart would mend neither Redis nor a worker

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        for client in clients.values():
            await client.aclose()

    return Starlette(
        routes=[
            Route("/", _page()),
            Route("/health", health),
            Route("/status", status),
            Route("/metrics", metrics),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", one_model),
            Route("/v1/chat/completions", chat_completions, methods=["POST"]),
            Route("/v1/completions", text_completions, methods=["POST"]),
            Route("/v1/embeddings", embeddings, methods=["POST"]),
            Route("/v1/rerank", rerank, methods=["POST"]),
        ],
        middleware=[Middleware(Guard, rules)],
        exception_handlers={LlmbusError: _failure, HTTPException: _failure, Exception: _failure},
        lifespan=lifespan,
    )


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {request.url.path}; the API is under /v1"
        return ApiError(error.status_code, "unknown_url", problem).response()
    if isinstance(error, BusError):
        log.warning("%s", error)
    if isinstance(error, LlmbusError):
        return as_api_error(error).response()
    return ApiError(500, "internal", "the gateway failed; see its log").response()


async def _event_stream(events: AsyncGenerator[Json]) -> Response:
    first = await anext(events)  # until here, a refusal can still have its own status

    async def lines() -> AsyncIterator[bytes]:
        async with aclosing(events):
            try:
                yield _line(first)
                async for event in events:
                    yield _line(event)
            except LlmbusError as error:
                if isinstance(error, BusError):  # the caller is only told to look here
                    log.warning("%s", error)
                yield _line(as_api_error(error).body)
        yield b"data: [DONE]\n\n"

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)


def _line(event: Json) -> bytes:
    # Some clients also split lines at these three, which JSON leaves as they are.
    data = msgspec.json.encode(event)
    for raw in "\x85\u2028\u2029":
        data = data.replace(raw.encode(), b"\\u%04x" % ord(raw))
    return b"data: %b\n\n" % data


def _page() -> Response:
    """Only the page's own script and style may run, whatever a model writes."""
    html = (resources.files("llmbus.gateway") / "page.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return HTMLResponse(html, headers={"content-security-policy": "; ".join(policy)})
