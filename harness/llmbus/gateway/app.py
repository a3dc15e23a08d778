"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from llmbus.client import LlmbusError
from llmbus.client.relay import Relay
from llmbus.concurrency import cancel_all
from llmbus.gateway import responses
from llmbus.gateway.batches.files import Files
from llmbus.gateway.batches.routes import BatchRoutes
from llmbus.gateway.batches.service import BatchService
from llmbus.gateway.batches.store import Batches
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Endpoint, Events
from llmbus.gateway.endpoints import ENDPOINTS
from llmbus.gateway.errors import (
    ApiError,
    as_api_error,
    bad_request,
    internal,
    json_response,
    shape_for,
)
from llmbus.gateway.guard import Access, Guard
from llmbus.gateway.metrics import metrics_page
from llmbus.gateway.models import Models, Route
from llmbus.gateway.page import page
from llmbus.gateway.responses.collector import collect_responses
from llmbus.gateway.sse import EventStream

Handler = Callable[[Request], Awaitable[Json | Events | Response]]


def create_app(
    clients: Mapping[str, Relay], rules: Access, *, wait_for_worker: bool = False
) -> Starlette:
    """`clients` has one for each queue, by name. The app closes them when it stops."""
    models = Models(clients, wait_for_worker=wait_for_worker)
    records = next(iter(clients.values())).records
    batches, files = Batches(records), Files(records)
    bulk = BatchRoutes(batches, files, list(clients))
    started = int(time.time())

    def record(route: Route) -> Json:
        """With the fields of OpenAI's, and then of Anthropic's."""
        date = datetime.fromtimestamp(started, UTC)
        theirs = {
            "type": "model",
            "display_name": route.name,
            "created_at": date,
            "lifecycle": "active",
        }
        ours = {"owned_by": "llmbus", "tasks": route.tasks}
        return {"id": route.name, "object": "model", "created": started, **ours, **theirs}

    async def list_models(_: Request) -> Json:
        return {
            "object": "list",
            "data": list(map(record, await models.listed())),
            "has_more": False,
        }

    async def one_model(request: Request) -> Json:
        return record(await models.find(request.path_params["name"]))

    def posted(endpoint: Endpoint) -> Handler:
        async def answer(request: Request) -> Json | Events:
            request.state.id = endpoint.new_id()
            body = Body.read(await request.body())
            return await endpoint.answer(body, Caller(request.state.id, models))

        return answer

    async def one_response(request: Request) -> Json | Events:
        name = request.path_params["id"]
        if request.method == "DELETE":
            return await responses.delete(models, name)
        return await responses.retrieve(models, name, Body(dict(request.query_params)))

    async def status(_: Request) -> Json:
        return {"queues": await models.statuses()}

    async def health(_: Request) -> Json:
        return {"status": "ok"}  # a restart would mend neither Redis nor a worker

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        services = [BatchService(models, batches, files).run()]
        services += map(collect_responses, clients.values())
        working = list(map(asyncio.create_task, services))
        yield
        await cancel_all(working)
        for client in clients.values():
            await client.aclose()

    return Starlette(
        routes=[
            *(_route(path, posted(endpoint), "POST") for path, endpoint in ENDPOINTS.items()),
            _route("/v1/responses/{id}", one_response, "GET", "DELETE"),
            _route(
                "/v1/responses/{id}/cancel",
                lambda request: responses.cancel(models, request.path_params["id"]),
                "POST",
            ),
            _route("/v1/files", bulk.upload, "POST"),
            _route("/v1/files", bulk.files),
            _route("/v1/files/{id}", bulk.file),
            _route("/v1/files/{id}", bulk.delete, "DELETE"),
            _route("/v1/files/{id}/content", bulk.content),
            _route("/v1/batches", bulk.create, "POST"),
            _route("/v1/batches", bulk.batches),
            _route("/v1/batches/{id}", bulk.batch),
            _route("/v1/batches/{id}/cancel", bulk.cancel, "POST"),
            _route("/v1/models", list_models),
            _route("/v1/models/{name:path}", one_model),
            _route("/status", status),
            _route("/metrics", lambda _: metrics_page(clients)),
            _route("/health", health),
            routing.Route("/", page()),
        ],
        middleware=[Middleware(Guard, rules)],
        exception_handlers={LlmbusError: _failure, HTTPException: _failure, Exception: _failure},
        lifespan=lifespan,
    )


def _route(path: str, handler: Handler, *methods: str) -> routing.Route:
    is_named = path.startswith(("/v1/responses", "/v1/messages"))

    async def respond(request: Request) -> Response:
        found = await handler(request)
        if isinstance(found, dict):
            found = json_response(found)
        elif not isinstance(found, Response):
            found = EventStream(found, shape_for(path), named=is_named)
        return _with_id(request, found)

    return routing.Route(path, respond, methods=list(methods or ["GET"]))


def _with_id(request: Request, response: Response) -> Response:
    if name := getattr(request.state, "id", None):
        response.headers["x-request-id"] = response.headers["request-id"] = name
    return response


async def _failure(request: Request, error: Exception) -> Response:
    path, failure = request.scope["path"], internal()
    if isinstance(error, HTTPException) and error.status_code == 400:  # a form that cannot be read
        failure = bad_request(error.detail)
    elif isinstance(error, HTTPException):
        problem = f"{error.detail}: {request.method} {path}; the API is under /v1"
        failure = ApiError(error.status_code, "unknown_url", problem)
    elif isinstance(error, LlmbusError):
        failure = as_api_error(error)
    return _with_id(request, failure.response(path))
