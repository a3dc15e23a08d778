"""Builds the gateway's Starlette app, with the table of all its routes.

The POST routes that ask a model come from `endpoints.py`. Any other route is a line in the list at
the end of `create_app`. A handler takes the request and returns a dict for JSON, an async generator
of dicts for server-sent events, or a `Response`. It refuses by raising `ApiError`.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from llmbus.client import LlmbusError
from llmbus.concurrency import cancel_all
from llmbus.gateway import responses
from llmbus.gateway.attachments import Attachments
from llmbus.gateway.batches.files import FileStore
from llmbus.gateway.batches.routes import BatchRoutes
from llmbus.gateway.batches.service import BatchService
from llmbus.gateway.batches.store import BatchStore
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Endpoint, Events
from llmbus.gateway.endpoints import ENDPOINTS
from llmbus.gateway.errors import (
    ApiError,
    as_api_error,
    bad_request,
    internal,
    json_response,
)
from llmbus.gateway.guard import AccessRules, Guard
from llmbus.gateway.metrics import metrics_page
from llmbus.gateway.models import ModelRegistry, ServedModel
from llmbus.gateway.page import page
from llmbus.gateway.queue_clients import QueueClients
from llmbus.gateway.responses.collector import collect_responses
from llmbus.gateway.sse import EventStream
from llmbus.gateway.traces import Traces
from llmbus.tracing import configured_tracer

Handler = Callable[[Request], Awaitable[Json | Events | Response]]

_LARGE_BYTES = 1 << 20  # A larger body is parsed on a thread, so that streams go on.


def create_app(
    clients: QueueClients, rules: AccessRules, *, wait_for_worker: bool = False
) -> Starlette:
    """Returns the app, which closes the clients when it stops."""
    models = ModelRegistry(clients, wait_for_worker=wait_for_worker)
    tracer = configured_tracer("llmbus-gateway")
    records = clients.first.records
    batches, files = BatchStore(records), FileStore(records)
    attachments = Attachments(files, clients)
    batch_routes = BatchRoutes(batches, files, clients)
    started = int(time.time())

    def describe(model: ServedModel) -> Json:
        """Returns an entry of `/v1/models`, with the fields of both OpenAI and Anthropic."""
        date = datetime.fromtimestamp(started, UTC)
        anthropic = {
            "type": "model",
            "display_name": model.name,
            "created_at": date,
            "lifecycle": "active",
            "max_input_tokens": model.context,
            "max_tokens": model.context if "generate" in model.tasks else None,
        }
        ours: Json = {"owned_by": "llmbus", "tasks": model.tasks, "max_model_len": model.context}
        ours["inputs"] = model.inputs
        return {"id": model.name, "object": "model", "created": started, **ours, **anthropic}

    async def list_models(_: Request) -> Json:
        return {
            "object": "list",
            "data": list(map(describe, await models.listed())),
            "has_more": False,
        }

    async def one_model(request: Request) -> Json:
        return describe(await models.find(request.path_params["name"]))

    def handler_for(endpoint: Endpoint) -> Handler:
        async def answer(request: Request) -> Json | Events:
            request.state.id = endpoint.new_id()
            data = await request.body()
            is_large = len(data) > _LARGE_BYTES
            body = await asyncio.to_thread(Body.read, data) if is_large else Body.read(data)
            state = request.state
            caller = Caller(state.id, models, attachments, traceparent=state.traceparent)
            return await endpoint.answer(body, caller)

        return answer

    async def one_response(request: Request) -> Json | Events:
        name = request.path_params["id"]
        if request.method == "DELETE":
            return await responses.delete(models, name)
        return await responses.retrieve(models, name, Body(dict(request.query_params)))

    async def response_input(request: Request) -> Json:
        return await responses.list_input(models, request.path_params["id"], request.query_params)

    async def status(_: Request) -> Json:
        return {"queues": await clients.statuses()}

    async def health(_: Request) -> Json:
        # A restart would mend neither Redis nor a worker, so this checks neither.
        return {"status": "ok"}

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        """Runs the work on batches and background responses for as long as the app is up."""
        batch_service = BatchService(models, attachments, batches, files)
        tasks = list(map(asyncio.create_task, [batch_service.run(), collect_responses(models)]))
        yield
        await cancel_all(tasks)
        await clients.close()
        if tracer:
            tracer.close()

    return Starlette(
        routes=[
            # The POST routes that ask a model are listed in endpoints.py.
            *(_route(path, handler_for(endpoint), "POST") for path, endpoint in ENDPOINTS.items()),
            # Every other route is listed here.
            _route("/v1/responses/{id}", one_response, "GET", "DELETE"),
            _route(
                "/v1/responses/{id}/cancel",
                lambda request: responses.cancel(models, request.path_params["id"]),
                "POST",
            ),
            _route("/v1/responses/{id}/input_items", response_input),
            _route("/v1/files", batch_routes.upload, "POST"),
            _route("/v1/files", batch_routes.files),
            _route("/v1/files/{id}", batch_routes.file),
            _route("/v1/files/{id}", batch_routes.delete, "DELETE"),
            _route("/v1/files/{id}/content", batch_routes.content),
            _route("/v1/batches", batch_routes.create, "POST"),
            _route("/v1/batches", batch_routes.batches),
            _route("/v1/batches/{id}", batch_routes.batch),
            _route("/v1/batches/{id}/cancel", batch_routes.cancel, "POST"),
            _route("/v1/models", list_models),
            _route("/v1/models/{name:path}", one_model),
            _route("/status", status),
            _route("/metrics", lambda _: metrics_page(clients)),
            _route("/health", health),
            routing.Route("/", page()),
        ],
        middleware=[Middleware(Guard, rules), Middleware(Traces, tracer)],
        exception_handlers={
            LlmbusError: _error_response,
            HTTPException: _error_response,
            Exception: _error_response,
        },
        lifespan=lifespan,
    )


def _route(path: str, handler: Handler, *methods: str) -> routing.Route:
    """Wraps a handler as a Starlette route. The method is GET unless others are given."""

    async def respond(request: Request) -> Response:
        found = await handler(request)
        if isinstance(found, dict):
            found = json_response(found)
        elif not isinstance(found, Response):
            found = EventStream(found, path)
        return _with_id(request, found)

    return routing.Route(path, respond, methods=list(methods or ["GET"]))


def _with_id(request: Request, response: Response) -> Response:
    """Adds the request's id to the response, in OpenAI's header and in Anthropic's."""
    if name := getattr(request.state, "id", None):
        response.headers["x-request-id"] = response.headers["request-id"] = name
    return response


async def _error_response(request: Request, error: Exception) -> Response:
    """Answers any exception in the error format of the API that was called."""
    path, failure = request.scope["path"], internal()
    if isinstance(error, HTTPException) and error.status_code == 400:  # The form cannot be parsed.
        failure = bad_request(error.detail)
    elif isinstance(error, HTTPException):
        cure = "llmbus does not serve it" if path.startswith("/v1/") else "the API is under /v1"
        problem = f"{error.detail}: {request.method} {path}; {cure}"
        failure = ApiError(error.status_code, "unknown_url", problem)
    elif isinstance(error, LlmbusError):
        failure = as_api_error(error)
    return _with_id(request, failure.response(path))
