"""Takes requests and their replies out of Redis, once nobody will read them."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from redis.exceptions import NoPermissionError

from llmbus.client.multiplexing import Entries, RequestWriter
from llmbus.client.wire import cancellation, is_final
from llmbus.redis.keys import Keys

_REMEMBERED = 20_000  # requests; the reply of an older one is read again before it is deleted
_IDS_PER_TRIP = 256


@dataclass(slots=True)
class _Known:
    entry: bytes | None = None  # of the requests stream, if this client sent it
    has_twin: bool = False  # another entry may have its id, and would run once the reply is gone
    is_finished: bool = False

    def begin(self, entries: Entries) -> None:
        """The first entry of a reply names the entry that it answers."""
        self.has_twin |= self.entry not in (None, entries[0][1].get(b"entry", self.entry))


class Forgetter:
    """A finished reply is deleted from here. Any other request is left to the workers."""

    def __init__(self, redis: Any, keys: Keys, writer: RequestWriter) -> None:
        self._redis = redis
        self._keys = keys
        self._writer = writer
        self._known: OrderedDict[str, _Known] = OrderedDict()
        self._may_delete = True

    def sent(self, request_id: str, entry: bytes | None) -> None:
        """Without an entry, Redis has not answered, and may or may not have added one."""
        known = self._of(request_id)
        known.has_twin |= known.entry is not None or entry is None
        known.entry, known.is_finished = entry, False

    def began(self, request_id: str, entries: Entries) -> None:
        self._of(request_id).begin(entries)

    def finished(self, request_id: str) -> None:
        self._of(request_id).is_finished = True

    async def forget(self, request_ids: Sequence[str]) -> None:
        """It may be repeated after an error."""
        known = {each: self._known.get(each) or _Known() for each in request_ids}
        for ids in _in_trips([each for each in known if not known[each].is_finished]):
            await self._look_at({each: known[each] for each in ids})
        live = [each for each in known if known[each].has_twin or not known[each].is_finished]
        try:
            # These go first, so that a twin is not taken for a new request.
            for ids in _in_trips(live):
                await asyncio.gather(*map(self._leave_to_workers, ids))
        finally:  # a full Redis refuses those entries, but allows this
            for ids in _in_trips([each for each in known if known[each].is_finished]):
                await self._delete(ids)
        for each in known:
            self._known.pop(each, None)

    async def _look_at(self, known: dict[str, _Known]) -> None:
        if not await self._redis.xlen(self._keys.requests):
            for each in known.values():
                each.is_finished = True
            return
        by_key = {self._keys.reply(name).encode(): each for name, each in known.items()}
        for key, entries in await self._redis.xread(dict.fromkeys(by_key, b"0")):
            by_key[key].begin(entries)
            by_key[key].is_finished = is_final(entries[-1][1].get(b"json", b""))

    async def _leave_to_workers(self, request_id: str) -> None:
        await self._writer.add({"json": cancellation(request_id), "forget": b"1"})

    async def _delete(self, request_ids: list[str]) -> None:
        if self._may_delete:
            try:
                await self._redis.delete(*map(self._keys.reply, request_ids))
                return
            except NoPermissionError:  # a user that may only send can still have a worker do it
                self._may_delete = False
        await asyncio.gather(*map(self._leave_to_workers, request_ids))

    def _of(self, request_id: str) -> _Known:
        if request_id not in self._known:
            self._known[request_id] = _Known()
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return self._known[request_id]


def _in_trips(request_ids: list[str]) -> Iterator[list[str]]:
    for start in range(0, len(request_ids), _IDS_PER_TRIP):
        yield request_ids[start : start + _IDS_PER_TRIP]
