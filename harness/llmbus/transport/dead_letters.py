"""Lists, retries and drops dead letters, for `llmbus dead`.

A dead letter is the copy of a request that the queue gave up on, because workers died again and
again while they held it. exchange.lua writes them.
"""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from llmbus.protocol import LlmbusError, read_request
from llmbus.redis.blobs import Blobs, blobs_named
from llmbus.redis.connections import entry_time, server_time
from llmbus.redis.keys import Keys

_PAGE = 16  # letters are read this many at a time, since each can have 4 MiB
# A retry is one script, so that two operators cannot both send a letter, and a crash cannot lose
# it.
_RETRY = """
local dead, requests, reply, active = unpack(KEYS)
local letter, json, format, channel, job, digest = unpack(ARGV)
if #redis.call('XRANGE', dead, letter, letter) == 0 then return 'gone' end
-- Only a request with an id of its own, from the queue, is answered in the same place again.
local replaces = digest ~= '' and channel == ''
if replaces then
  if redis.call('HGET', active, reply) then return 'running' end
  local events = redis.call('XRANGE', reply, '-', '+')
  local first, last = events[1], events[#events]
  local fields = first and first[2] or {}
  for i = 1, #fields, 2 do
    if fields[i] == 'digest' and fields[i + 1] ~= digest then return 'reused' end
  end
  if last and not last[2][2]:find('"error":{"code":', 1, true) then return 'answered' end
end
local entry = redis.call('XADD', requests, '*', 'json', json, 'v', format)
if channel ~= '' then redis.call('HSET', job .. entry, 'channel', channel) end
if replaces then redis.call('DEL', reply) end
redis.call('XDEL', dead, letter)
return entry
"""
_PROBLEMS = {
    "gone": "someone else has just retried or dropped {}",
    "running": "the queue still holds a request {}; retry once a worker or purge has ended it",
    "answered": "{} has been sent again and answered since; drop its letter",
    "reused": "the id {} now belongs to another request; retry once that reply has expired",
}


class DeadLetter(NamedTuple):
    """One dead letter: a request's id and body, as they were submitted."""

    entry: str  # its id in the dead-letter stream
    id: str
    json: bytes
    format: bytes
    channel: bytes  # where it is answered, if it came by pub/sub

    @property
    def seconds(self) -> float:
        """When the queue gave up on the request, in seconds since the epoch."""
        return entry_time(self.entry) / 1000


class DeadLetters:
    """The dead-letter stream of one queue."""

    def __init__(self, redis: Any, keys: Keys) -> None:
        self._redis = redis
        self._keys = keys

    async def __aiter__(self) -> AsyncIterator[DeadLetter]:
        """Yields the letters that exist now, oldest first.

        Later ones are left out, since a letter that the caller retries may well come back.
        """
        start, end = "-", await server_time(self._redis)
        while page := await self._redis.xrange(self._keys.dead, start, end, _PAGE):
            for entry, fields in page:
                yield DeadLetter(
                    entry.decode(),
                    fields.get(b"id", b"").decode(errors="replace"),
                    fields.get(b"json", b""),
                    fields.get(b"v", b"1"),
                    fields.get(b"channel", b""),
                )
            start = f"({page[-1][0].decode()}"

    async def retry(self, letter: DeadLetter) -> str:
        """Submits the request again, and returns the id that it will be answered under.

        If the request has an id of its own, the new reply takes the place of its error.
        """
        keys, names = self._keys, self._keys.for_script()
        declared = keys.dead, keys.requests, keys.reply(letter.id), names["active"]
        digest = read_request(letter.json).digest or ""  # a request without an id has none
        arguments = letter.entry, letter.json, letter.format, letter.channel, names["job"], digest
        await Blobs(self._redis, keys).extend(blobs_named(letter.json))
        outcome = (await self._redis.eval(_RETRY, len(declared), *declared, *arguments)).decode()
        if outcome in _PROBLEMS:
            raise LlmbusError(_PROBLEMS[outcome].format(letter.id))
        return letter.id if digest else str(outcome)

    async def drop(self, letter: DeadLetter) -> None:
        await self._redis.xdel(self._keys.dead, letter.entry)
