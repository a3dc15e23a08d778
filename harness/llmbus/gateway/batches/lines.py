"""One line of a batch's input, to its line of output."""

import asyncio
import hashlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from llmbus.client import BusError, LlmbusError, NoWorkerError
from llmbus.client.batch.retrying import retry_overloaded
from llmbus.client.batch.rows import Rows
from llmbus.gateway.batches.store import Batch
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Tally
from llmbus.gateway.endpoints import ENDPOINTS
from llmbus.gateway.errors import as_api_error, encode, internal, unsupported
from llmbus.gateway.models import Models
from llmbus.protocol.requests import BACKGROUND, MAX_ID_LENGTH
from llmbus.redis.connections import retry_delay

log = logging.getLogger(__name__)

_IN_A_BATCH = {"priority": BACKGROUND, "timeout": None}


class Line(NamedTuple):
    number: int  # in the file
    custom_id: str | None
    body: Any
    problem: str | None


class Settled(NamedTuple):
    data: bytes
    failed: bool
    tally: Tally


def read_lines(rows: Rows, endpoint: str) -> Iterator[Line]:
    seen: set[int] = set()  # digests, since an id may be long
    for row in rows:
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
        yield Line(row.line, name, fields.get("body"), problem)


async def settle(batch: Batch, line: Line, models: Models, tally: Tally) -> Settled:
    """Its requests are named after the line, so whoever takes over finds their replies."""
    if line.problem:
        return refused(batch, line, "invalid_request", line.problem)
    endpoint = ENDPOINTS[batch.endpoint]
    name = endpoint.prefix + _line_id(batch, line)

    async def attempt(suffix: str) -> Json:
        named = name + suffix.replace("-", ".")  # a dash begins a part, as of several prompts
        failures = 0
        while True:
            body = Body(line.body)
            if body.take("stream", bool) or body.take("background", bool):
                raise unsupported("a line of a batch takes neither stream nor background")
            try:
                answer = await endpoint.answer(body, Caller(named, models, _IN_A_BATCH, tally))
            except (NoWorkerError, BusError):  # neither is the line's fault
                await asyncio.sleep(retry_delay(failures, longest=1))
                failures += 1
                continue
            assert isinstance(answer, dict)
            return answer

    try:
        status, body = 200, await retry_overloaded(attempt)
    except LlmbusError as error:
        status, body = as_api_error(error).status, as_api_error(error).body
    except Exception:
        log.exception("line %d of %s failed", line.number, batch.id)
        status, body = 500, internal().body
    response = {"status_code": status, "request_id": name, "body": body}
    return Settled(_encode(batch, line, response, None), status != 200, tally)


def refused(batch: Batch, line: Line, code: str, message: str) -> Settled:
    error = {"code": code, "message": f"line {line.number}: {message}"}
    return Settled(_encode(batch, line, None, error), True, Tally())


def _encode(batch: Batch, line: Line, response: Json | None, error: Json | None) -> bytes:
    name = f"batch_req_{_line_id(batch, line)}"
    record = {"id": name, "custom_id": line.custom_id, "response": response, "error": error}
    return encode(record) + b"\n"


def _line_id(batch: Batch, line: Line) -> str:
    return _digest(f"{batch.id}/{line.number}")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()
