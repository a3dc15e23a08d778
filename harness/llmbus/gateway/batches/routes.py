"""The HTTP handlers of `/v1/files` and `/v1/batches`. `app.py` maps the paths to them."""

from typing import Annotated, Literal

from msgspec import Meta
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from llmbus.gateway.batches.files import DEFAULT_LIFETIME_SECONDS, FileStore
from llmbus.gateway.batches.store import BatchRecord, BatchStore
from llmbus.gateway.bodies import Body, Json, checked
from llmbus.gateway.errors import ApiError, bad_request
from llmbus.gateway.paging import new_id, page_of
from llmbus.gateway.queue_clients import QueueClients
from llmbus.protocol.attachments import MAX_FILE_BYTES, MAX_IMAGE_BYTES

MAX_OPEN_BATCHES = 100
_WINDOW_SECONDS = 86_400
_Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
_Purpose = Literal["batch", "vision", "user_data"]
_ATTACHMENT_BYTES = {"vision": MAX_IMAGE_BYTES, "user_data": MAX_FILE_BYTES}
_Lifetime = Annotated[int, Meta(ge=3600, le=30 * 86_400)]
_Short = Annotated[str, Meta(max_length=512)]


class BatchRoutes:
    def __init__(self, batches: BatchStore, files: FileStore, clients: QueueClients) -> None:
        self._clients = clients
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
            purpose, size = checked("purpose", form.get("purpose"), _Purpose), file.size or 0
            if size > (most := _ATTACHMENT_BYTES.get(purpose, size)):
                problem = f"a file for {purpose} may have {most:,} bytes"
                raise ApiError(413, "too_large", f"{problem}; scale it down, or split it", "file")
            seconds = checked("expires_after.seconds", lifetime, _Lifetime)
            name = (file.filename or "input.jsonl")[:256]
            return (await self._files.upload(file.file, size, name, purpose, seconds)).public()

    async def files(self, request: Request) -> Json:
        query = dict(request.query_params)
        files = [f for f in await self._files.all() if query.get("purpose") in (None, f.purpose)]
        # A caller that deletes what it lists asks for the page after a file that has gone.
        if after := query.get("after") and await self._files.place_of(query["after"]):
            is_ascending = query.get("order") == "asc"
            files = [f for f in files if (f.place > after if is_ascending else f.place < after)]
            del query["after"]
        return page_of([file.public() for file in files], query, default_limit=10_000)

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
        await self._files.keep_place(file)
        await self._files.delete(file)
        return {"id": file.id, "object": "file", "deleted": True}

    async def create(self, request: Request) -> Json:
        """Stores a new batch, which the `BatchService` of any gateway then claims."""
        body, (now, name) = Body.read(await request.body()), new_id("batch_")
        body.take("completion_window", Literal["24h"])
        lifetime = body.take("output_expires_after", Json, {}).get(
            "seconds", DEFAULT_LIFETIME_SECONDS
        )
        await self._clients.find_new()
        batch = BatchRecord(
            id=name,
            endpoint=body.require("endpoint", _Endpoint),
            input_file_id=body.require("input_file_id", str),
            metadata=body.take("metadata", Annotated[dict[_Short, _Short], Meta(max_length=16)]),
            created_at=now,
            expires_at=now + _WINDOW_SECONDS,
            kept_seconds=checked("output_expires_after.seconds", lifetime, _Lifetime),
            queues=list(self._clients),
        )
        body.close()
        file = await self._files.get(batch.input_file_id)
        if file.purpose in _ATTACHMENT_BYTES:
            problem = f"{file.id} is for {file.purpose}; upload the input with the purpose batch"
            raise bad_request(problem, "input_file_id")
        if len(await self._batches.open.names()) >= MAX_OPEN_BATCHES:
            problem = f"{MAX_OPEN_BATCHES} batches are open already; try again later"
            raise ApiError(429, "overloaded", problem)
        file.expires_at = max(file.expires_at, batch.expires_at + 3600)
        await self._files.publish(file)
        await self._batches.add(batch)
        return batch.public()

    async def batches(self, request: Request) -> Json:
        batches = await self._batches.all()
        return page_of([batch.public() for batch in batches], request.query_params)

    async def batch(self, request: Request) -> Json:
        return (await self._batches.get(request.path_params["id"])).public()

    async def cancel(self, request: Request) -> Json:
        if not (batch := await self._batches.get(request.path_params["id"])).has_ended:
            await self._batches.cancel(batch)
        return await self.batch(request)
