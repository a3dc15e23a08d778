"""One line of a batch's input, to its line of output."""

import asyncio
import hashlib
import logging
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from llmbus.client import BusError, LlmbusError, NoWorkerError
from llmbus.client.batch.rows import TextRows
from llmbus.gateway.batches.line_callers import Collector, LineCaller, LineRequests, Unanswered
from llmbus.gateway.batches.store import BatchRecord
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.endpoints import ENDPOINTS
from llmbus.gateway.errors import as_api_error, encode, internal, unsupported
from llmbus.gateway.models import Models
from llmbus.protocol.requests import MAX_ID_LENGTH
from llmbus.retrying import retry_delay

log = logging.getLogger(__name__)


class Line(NamedTuple):
    place: int  # among the lines, from 0
    number: int  # in the file, where blank lines count too
    custom_id: str | None
    body: Any
    problem: str | None


class Settled(NamedTuple):
    data: bytes
    failed: bool


def read_lines(rows: TextRows, endpoint: str) -> Iterator[Line]:
    seen: set[int] = set()  # digests, since an id may be long
    for place, row in enumerate(rows):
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
        yield Line(place, row.line, name, fields.get("body"), problem)


async def settle(batch: BatchRecord, line: Line, models: Models, tally: LineRequests) -> Settled:
    """Its requests are named after the line, so whoever takes over finds their replies."""
    return await _settle(batch, line, LineCaller(_name(batch, line), models, tally))


async def collect(
    batch: BatchRecord, line: Line, models: Models, tally: LineRequests
) -> Settled | None:
    """Its result, if that is there already. `tally` learns the ids of what may have been sent."""
    try:
        settled = await _settle(batch, line, Collector(_name(batch, line), models, tally))
    except Unanswered:
        return None
    return settled if tally.queues else None


def refused(batch: BatchRecord, line: Line, code: str, message: str) -> Settled:
    error = {"code": code, "message": f"line {line.number}: {message}"}
    return Settled(_encode(batch, line, None, error), failed=True)


async def _settle(batch: BatchRecord, line: Line, caller: LineCaller) -> Settled:
    if line.problem:
        return refused(batch, line, "invalid_request", line.problem)
    try:
        status, body = 200, await _answer(batch, line, caller)
    except LlmbusError as error:
        status, body = as_api_error(error).status, as_api_error(error).body
    except Unanswered:
        raise
    except Exception:
        log.exception("line %d of %s failed", line.number, batch.id)
        status, body = 500, internal().body
    response = {"status_code": status, "request_id": caller.id, "body": body}
    return Settled(_encode(batch, line, response, None), failed=status != 200)


async def _answer(batch: BatchRecord, line: Line, caller: LineCaller) -> Json:
    for failures in count():
        body = Body(line.body)
        if body.take("stream", bool) or body.take("background", bool):
            raise unsupported("a line of a batch takes neither stream nor background")
        try:
            answer = await ENDPOINTS[batch.endpoint].answer(body, caller)
        except (NoWorkerError, BusError):  # neither is the line's fault
            await asyncio.sleep(retry_delay(failures, longest=1))
        else:
            assert isinstance(answer, dict)
            return answer
    raise AssertionError("count never ends")


def _name(batch: BatchRecord, line: Line) -> str:
    return ENDPOINTS[batch.endpoint].prefix + _line_id(batch, line)


def _encode(batch: BatchRecord, line: Line, response: Json | None, error: Json | None) -> bytes:
    name = f"batch_req_{_line_id(batch, line)}"
    record = {"id": name, "custom_id": line.custom_id, "response": response, "error": error}
    return encode(record) + b"\n"


def _line_id(batch: BatchRecord, line: Line) -> str:
    return _digest(f"{batch.id}/{line.number}")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()
