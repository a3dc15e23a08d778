"""Sends a batch's rows to the queue, and deletes their replies once the results are on disk.

A request's id is `RUN-ROW`, so a later start of the same run finds the replies that are waiting.
"""

import secrets
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from llmbus.cli.batch.row_files import RowFiles
from llmbus.cli.batch.row_results import RowResult
from llmbus.client.raw import RawClient
from llmbus.client.streams import succeeded
from llmbus.protocol import Reply, RequestError
from llmbus.retrying import retry

_ROWS_PER_TRIP = 512


class RowRange(NamedTuple):
    """Rows that an earlier start sent, and whose replies nobody will read."""

    run: str
    rows: range
    may_be_running: bool = False
    part: str = ""  # This follows the row's number in each id.


def new_run() -> str:
    """Returns a new run: the random prefix of a batch's request ids."""
    return secrets.token_hex(8)


class RowSender:
    """Sends rows, and remembers the ids of their requests until `forget` deletes them."""

    def __init__(self, client: RawClient, run: str | None) -> None:
        """`run` names the requests, so that they outlive this process.

        It is None on pub/sub channels, which keep no reply.
        """
        self._client = client
        self._run = run
        self._ids: dict[int, list[str]] = {}  # This has the id of every attempt, by row.
        self._files = RowFiles()

    async def answer(self, number: int, fields: Mapping[str, Any]) -> RowResult:
        """Returns the result of row `number`. It retries while the queue is full."""
        try:
            if "files" not in fields:
                return RowResult.from_reply(fields, await self._reply(number, fields))
            async with self._files.holding(fields["files"]) as blobs:
                reply = await self._reply(number, {**fields, "files": blobs})
            return RowResult.from_reply(fields, reply)
        except RequestError as error:
            return RowResult.from_error(error)

    async def _reply(self, number: int, fields: Mapping[str, Any]) -> Reply:
        async def attempt(refusals: int) -> Reply:
            name = self._run and f"{self._run}-{number}{_id_suffix(refusals)}"
            if name:
                self._ids.setdefault(number, []).append(name)
            reply = await self._client.answer({**fields, "id": name})
            is_refused = reply.error and reply.error.code == "overloaded"
            return succeeded(reply) if is_refused else reply

        return await retry(attempt, _is_overloaded, longest=2)

    async def forget(self, before: int | None = None) -> None:
        """Deletes the requests of the rows `before` that number, or of all, even running ones."""
        numbers = [number for number in self._ids if before is None or number < before]
        await self._client.forget(*(name for number in numbers for name in self._ids[number]))
        for number in numbers:
            del self._ids[number]


def _id_suffix(attempt: int) -> str:
    """Returns what a request's id ends with at this attempt.

    Each attempt needs a new id, because the old one would find the stored refusal again. The
    suffixes are the same at every start, so a later start finds the reply of an earlier one.
    """
    return f"-{attempt}" if attempt else ""


def _is_overloaded(error: Exception) -> bool:
    return isinstance(error, RequestError) and error.code == "overloaded"


async def delete_leftovers(client: RawClient, span: RowRange) -> None:
    """Deletes the requests and replies of a range of rows from an earlier start.

    Nothing records how often a row met a full queue, so this tries each attempt's id in turn until
    one has no reply.
    """
    for start in range(0, len(span.rows), _ROWS_PER_TRIP):
        names = [f"{span.run}-{n}{span.part}" for n in span.rows[start : start + _ROWS_PER_TRIP]]
        found: list[str] = []
        for attempt in count():
            if not (ids := [name + _id_suffix(attempt) for name in names]):
                break
            lengths = await client.records.run(partial(_reply_lengths, client, ids))
            names = [name for name, length in zip(names, lengths, strict=True) if length]
            found += ids if span.may_be_running else [name + _id_suffix(attempt) for name in names]
        # The last attempts go first, so that a kill in between leaves a trail to the rest.
        await client.forget(*reversed(found))


async def _reply_lengths(client: RawClient, ids: list[str], redis: Any) -> list[int]:
    pipeline = redis.pipeline(transaction=False)
    for each in ids:
        pipeline.xlen(client.records.keys.reply(each))
    return list(await pipeline.execute())
