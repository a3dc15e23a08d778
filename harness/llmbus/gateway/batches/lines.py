"""Reads the lines of a batch's input, and turns each into its line of output for `runner.py`."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any, NamedTuple

from llmbus.client import BusError, LlmbusError, NoWorkerError
from llmbus.client.batch.rows import TextRows
from llmbus.gateway.attachments import Attachments
from llmbus.gateway.batches.line_callers import (
    LineCaller,
    LineRequests,
    NoReplyError,
    ReadOnlyCaller,
)
from llmbus.gateway.batches.store import BatchRecord
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.endpoints import ENDPOINTS
from llmbus.gateway.errors import as_api_error, encode, internal, unsupported
from llmbus.gateway.models import ModelRegistry
from llmbus.protocol.requests import MAX_ID_LENGTH
from llmbus.retrying import retry

log = logging.getLogger(__name__)

_READ_AT_ONCE = 32


class InputLine(NamedTuple):
    """One line of the input. If it has a `problem`, it fails without being sent."""

    position: int  # This counts from 0, and skips blank lines.
    number: int  # This is the line's number in the file, where blank lines count too.
    custom_id: str | None
    body: Any
    problem: str | None


class LineResult(NamedTuple):
    """An encoded line for the output file, or for the error file if it `failed`."""

    data: bytes
    failed: bool


def _read_lines(rows: TextRows, endpoint: str) -> Iterator[InputLine]:
    """Yields the input's lines, with each one's `custom_id`, method and URL validated."""
    seen: set[int] = set()  # It holds digests, since an id may be long.
    for position, row in enumerate(rows):
        fields, problem = row.fields, row.problem
        name = fields.get("custom_id")
        if not isinstance(name, str) or not 0 < len(name) <= MAX_ID_LENGTH:
            name, problem = None, problem or f"custom_id must be 1 to {MAX_ID_LENGTH} characters"
        elif (digest := int(_digest(name), 16)) in seen:
            problem = "an earlier line has this custom_id"
        else:
            seen.add(digest)
        if (fields.get("method", "POST"), fields.get("url", endpoint)) != ("POST", endpoint):
            problem = problem or f"method must be POST, and url the batch's endpoint, {endpoint}"
        yield InputLine(position, row.line, name, fields.get("body"), problem)


async def lines_from(rows: TextRows, endpoint: str, first: int) -> AsyncIterator[InputLine]:
    """Yields the lines from a position on. The earlier ones are read too, to detect repeated ids.

    A thread does the reading, since a line may hold megabytes of images.
    """
    lines = islice(_read_lines(rows, endpoint), first, None)
    while True:
        reading = asyncio.create_task(asyncio.to_thread(list, islice(lines, _READ_AT_ONCE)))
        try:
            some: list[InputLine] = await asyncio.shield(reading)
        finally:
            await asyncio.wait([reading])  # The next reader of `rows` would share its file.
        if not some:
            return
        for line in some:
            yield line


async def answer_line(
    batch: BatchRecord,
    line: InputLine,
    models: ModelRegistry,
    attachments: Attachments,
    requests: LineRequests,
) -> LineResult:
    """Sends a line to the workers, notes its requests in `requests`, and returns its result.

    The requests' ids derive from the line, so a gateway that takes over finds their replies.
    """
    caller = LineCaller(_request_id(batch, line), models, attachments, requests)
    return await _result_of(batch, line, caller)


async def existing_result(
    batch: BatchRecord,
    line: InputLine,
    models: ModelRegistry,
    attachments: Attachments,
    requests: LineRequests,
) -> LineResult | None:
    """Returns the line's result if Redis has its replies already, and sends nothing.

    Either way, `requests` gets the ids of the requests that may have been sent.
    """
    caller = ReadOnlyCaller(_request_id(batch, line), models, attachments, requests)
    try:
        result = await _result_of(batch, line, caller)
    except NoReplyError:
        return None
    return result if requests.queues else None


def failed_line(batch: BatchRecord, line: InputLine, code: str, message: str) -> LineResult:
    """Returns the result of a line that never got an HTTP response."""
    error = {"code": code, "message": f"line {line.number}: {message}"}
    return LineResult(_encode(batch, line, None, error), failed=True)


async def _result_of(batch: BatchRecord, line: InputLine, caller: LineCaller) -> LineResult:
    if line.problem:
        return failed_line(batch, line, "invalid_request", line.problem)
    try:
        status, body = 200, await _answer(batch, line, caller)
    except LlmbusError as error:
        status, body = as_api_error(error).status, as_api_error(error).body
    except NoReplyError:
        raise
    except Exception:
        log.exception("line %d of %s failed", line.number, batch.id)
        status, body = 500, internal().body
    response = {"status_code": status, "request_id": caller.id, "body": body}
    return LineResult(_encode(batch, line, response, None), failed=status != 200)


async def _answer(batch: BatchRecord, line: InputLine, caller: LineCaller) -> Json:
    """Runs the line through its endpoint's handler.

    It retries while there is no worker or no Redis, since neither is the line's fault.
    """

    async def attempt(_: int) -> Json:
        body = Body(line.body)
        if body.take("stream", bool) or body.take("background", bool):
            raise unsupported("a line of a batch takes neither stream nor background")
        answer = await ENDPOINTS[batch.endpoint].answer(body, caller)
        assert isinstance(answer, dict)
        return answer

    return await retry(attempt, lambda e: isinstance(e, NoWorkerError | BusError), longest=1)


def _request_id(batch: BatchRecord, line: InputLine) -> str:
    return ENDPOINTS[batch.endpoint].prefix + _line_id(batch, line)


def _encode(
    batch: BatchRecord, line: InputLine, response: Json | None, error: Json | None
) -> bytes:
    name = f"batch_req_{_line_id(batch, line)}"
    record = {"id": name, "custom_id": line.custom_id, "response": response, "error": error}
    return encode(record) + b"\n"


def _line_id(batch: BatchRecord, line: InputLine) -> str:
    return _digest(f"{batch.id}/{line.number}")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()
