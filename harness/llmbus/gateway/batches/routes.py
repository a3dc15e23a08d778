"""The HTTP handlers of `/v1/files` and `/v1/batches`. `app.py` maps the paths to them."""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from llmbus.gateway.batches.files import DEFAULT_LIFETIME_SECONDS, FileStore
from llmbus.gateway.batches.store import BatchRecord, BatchStore
from llmbus.gateway.bodies import Body, Json, checked
from llmbus.gateway.errors import ApiError, bad_request

MAX_OPEN_BATCHES = 100
_WINDOW_SECONDS = 86_400
_Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
_Lifetime = Annotated[int, Meta(ge=3600, le=30 * 86_400)]
_Short = Annotated[str, Meta(max_length=512)]


class BatchRoutes:
    def __init__(self, batches: BatchStore, files: FileStore, queues: list[str]) -> None:
        self._queues = queues
        self._batches = batches
        self._files = files

    async def upload(self, request: Request) -> Json:
        async with request.form(max_files=1, max_fields=8) as form:
            file, lifetime = (
                form.get("file"),
                form.get("expires_after[seconds]", DEFAULT_LIFETIME_SECONDS),
            )
            if not isinstance(file, UploadFile):
                raise bad_request("send a multipart form with file and purpose", "file")
            checked("purpose", form.get("purpose"), Literal["batch"])
            seconds = checked("expires_after.seconds", lifetime, _Lifetime)
            name = (file.filename or "input.jsonl")[:256]
            return (await self._files.upload(file.file, file.size or 0, name, seconds)).public()

    async def files(self, request: Request) -> Json:
        purpose = request.query_params.get("purpose")
        found = [f.public() for f in await self._files.all() if purpose in (None, f.purpose)]
        is_ascending = request.query_params.get("order") == "asc"
        return _page(found[::-1] if is_ascending else found, request, default_limit=10_000)

    async def file(self, request: Request) -> Json:
        return (await self._files.get(request.path_params["id"])).public()

    async def content(self, request: Request) -> Response:
        file = await self._files.get(request.path_params["id"])
        headers = {"content-length": str(file.bytes), "x-content-type-options": "nosniff"}
        return StreamingResponse(
            self._files.content(file), 200, headers, "application/octet-stream"
        )

    async def delete(self, request: Request) -> Json:
        file = await self._files.get(request.path_params["id"])
        for batch in await self._batches.all(only_open=True):
            if batch.input_file_id == file.id and not batch.has_ended:
                raise bad_request(f"{batch.id} still reads this file; cancel that first")
        await self._files.delete(file)
        return {"id": file.id, "object": "file", "deleted": True}

    async def create(self, request: Request) -> Json:
        """Stores a new batch, which the `BatchService` of any gateway then claims."""
        body, now = Body.read(await request.body()), int(time.time())
        body.take("completion_window", Literal["24h"])
        lifetime = body.take("output_expires_after", Json, {}).get(
            "seconds", DEFAULT_LIFETIME_SECONDS
        )
        batch = BatchRecord(
            id=f"batch_{secrets.token_hex(12)}",
            endpoint=body.require("endpoint", _Endpoint),
            input_file_id=body.require("input_file_id", str),
            metadata=body.take("metadata", Annotated[dict[_Short, _Short], Meta(max_length=16)]),
            created_at=now,
            expires_at=now + _WINDOW_SECONDS,
            kept_seconds=checked("output_expires_after.seconds", lifetime, _Lifetime),
            queues=self._queues,
        )
        body.close()
        file = await self._files.get(batch.input_file_id)
        if len(await self._batches.open.names()) >= MAX_OPEN_BATCHES:
            problem = f"{MAX_OPEN_BATCHES} batches are open already; try again later"
            raise ApiError(429, "overloaded", problem)
        file.expires_at = max(file.expires_at, batch.expires_at + 3600)
        await self._files.publish(file)
        await self._batches.add(batch)
        return batch.public()

    async def batches(self, request: Request) -> Json:
        return _page(
            [batch.public() for batch in await self._batches.all()], request, default_limit=20
        )

    async def batch(self, request: Request) -> Json:
        return (await self._batches.get(request.path_params["id"])).public()

    async def cancel(self, request: Request) -> Json:
        if not (batch := await self._batches.get(request.path_params["id"])).has_ended:
            await self._batches.cancel(batch)
        return await self.batch(request)


def _page(records: Sequence[Json], request: Request, *, default_limit: int) -> Json:
    """Returns the page of a list that the query's `limit` and `after` select."""
    query: Any = request.query_params
    limit = checked(
        "limit", query.get("limit", default_limit), Annotated[int, Meta(ge=1, le=10_000)]
    )
    names = [record["id"] for record in records]
    if (after := query.get("after")) and after not in names:
        raise bad_request("after names nothing that is listed; begin again without it", "after")
    first = names.index(after) + 1 if after else 0
    shown = names[first : first + limit]
    return {
        "object": "list",
        "data": records[first : first + limit],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": first + limit < len(names),
    }
