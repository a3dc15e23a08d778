"""A batch's requests in Redis: asked under their rows' names, and deleted once they are on disk."""

import secrets
from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from llmbus.cli.batch.row_results import RowResult
from llmbus.client.batch.retrying import retry_overloaded, suffix_of
from llmbus.client.relay import Relay
from llmbus.client.streams import succeeded
from llmbus.protocol import Reply, RequestError

_ROWS_PER_TRIP = 512


class RowRange(NamedTuple):
    """Rows that an earlier start asked for, and whose replies nobody will read."""

    run: str
    rows: range
    may_be_running: bool = False
    part: str = ""  # follows the row's number in each id


def new_run() -> str:
    return secrets.token_hex(8)


class Replies:
    def __init__(self, client: Relay, run: str | None) -> None:
        """A named request outlives this process. Channels keep no reply, so they need no `run`."""
        self._client = client
        self._run = run
        self._ids: dict[int, list[str]] = {}  # of every attempt, by row

    async def answer(self, number: int, fields: Mapping[str, Any]) -> RowResult:
        async def attempt(suffix: str) -> Reply:
            name = self._run and f"{self._run}-{number}{suffix}"
            if name:
                self._ids.setdefault(number, []).append(name)
            reply = await self._client.answer({**fields, "id": name})
            is_refused = reply.error and reply.error.code == "overloaded"
            return succeeded(reply) if is_refused else reply

        try:
            return RowResult.judged(fields, await retry_overloaded(attempt))
        except RequestError as error:
            return RowResult.of(error)

    async def forget(self, before: int | None = None) -> None:
        """It takes the rows `before` that one, or else all, and ends those that still run."""
        numbers = [number for number in self._ids if before is None or number < before]
        await self._client.forget(*(name for number in numbers for name in self._ids[number]))
        for number in numbers:
            del self._ids[number]


async def sweep(client: Relay, span: RowRange) -> None:
    """Nobody noted how often a row met a full queue, so this follows the refusals to their end."""
    for start in range(0, len(span.rows), _ROWS_PER_TRIP):
        names = [f"{span.run}-{n}{span.part}" for n in span.rows[start : start + _ROWS_PER_TRIP]]
        found: list[str] = []
        for attempt in count():
            if not (ids := [name + suffix_of(attempt) for name in names]):
                break
            lengths = await client.records.run(partial(_reply_lengths, client, ids))
            names = [name for name, length in zip(names, lengths, strict=True) if length]
            found += ids if span.may_be_running else [name + suffix_of(attempt) for name in names]
        # The last attempts go first, so that a kill in between leaves a trail to the rest.
        await client.forget(*reversed(found))


async def _reply_lengths(client: Relay, ids: list[str], redis: Any) -> list[int]:
    pipeline = redis.pipeline(transaction=False)
    for each in ids:
        pipeline.xlen(client.records.keys.reply(each))
    return list(await pipeline.execute())
