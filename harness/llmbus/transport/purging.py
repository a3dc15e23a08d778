"""Empties a queue, for `llmbus purge`, and for `llmbus up` when a model cannot be loaded.

It calls exchange.lua as a worker would, and answers every request that it takes as cancelled or
failed. So it needs no real worker, and every client still gets its final reply.
"""

import secrets
from functools import partial
from itertools import count
from typing import Any

from llmbus.protocol import Reply, RequestError
from llmbus.protocol.replies import Usage
from llmbus.redis.connections import entry_time, server_time
from llmbus.redis.keys import Keys
from llmbus.settings import RedisSettings
from llmbus.transport.delivery import failed, fill_from_request
from llmbus.transport.entries import PendingWrite, QueueDelivery, read_entry, registration_of
from llmbus.transport.exchange import (
    Exchange,
    ExchangeCall,
    Purge,
    QueueLimits,
    Registration,
    TakenRequest,
)

_NO_LIMIT = 1 << 40
_KEYS_PER_TRIP = 1000
# This is one script, since an id could begin to run again between a check and a delete. It spares
# the reply of a response that a gateway has stored, since that reply may be the response's only
# result. The id of such a reply may end in the number of an attempt.
_DELETE_FINISHED = """
local replies, responses, deleted = ARGV[1], ARGV[2], 0
for i = 2, #KEYS do
  local id = KEYS[i]:sub(#replies + 1):gsub('%.%d+$', '')
  local is_stored = id:find('^resp_') and redis.pcall('EXISTS', responses .. id) ~= 0
  if not (is_stored or redis.call('HGET', KEYS[1], KEYS[i])) then
    deleted = deleted + redis.call('DEL', KEYS[i])
  end
end
return deleted
"""


async def purge(
    redis: Any, keys: Keys, reply_ttl: int, *, running: bool, failure: RequestError | None = None
) -> int:
    """Cancels the requests that were submitted until now, and returns how many there were.

    Those that workers hold are cancelled only with `running`. With a `failure`, they get that
    error instead.
    """
    # The running ones go last, or workers would fill their places from the backlog.
    sweep = partial(_sweep, redis, keys, reply_ttl, failure=failure)
    return await sweep(running=False) + (await sweep(running=True) if running else 0)


async def purge_replies(redis: Any, keys: Keys) -> int:
    """Deletes the replies of the requests that have ended, and returns how many those were."""
    active, deleted = keys.for_script()["active"], 0
    replies: list[bytes] = []

    async def delete() -> int:
        arguments = active, *replies, keys.reply(""), keys.response("")
        return int(await redis.eval(_DELETE_FINISHED, 1 + len(replies), *arguments))

    async for key in redis.scan_iter(match=keys.reply("*"), count=_KEYS_PER_TRIP):
        replies.append(key)
        if len(replies) == _KEYS_PER_TRIP:
            deleted += await delete()
            replies.clear()
    return deleted + await delete()


async def _sweep(
    redis: Any, keys: Keys, reply_ttl: int, *, running: bool, failure: RequestError | None = None
) -> int:
    """Takes and cancels requests until none from before its start is left. Returns their number."""
    before = await server_time(redis)
    exchange, name = Exchange(redis, keys), f"purge-{secrets.token_hex(4)}"
    limits = QueueLimits(
        int(RedisSettings.lease * 1000), reply_ttl, _NO_LIMIT, _NO_LIMIT, _NO_LIMIT
    )
    writes: list[PendingWrite] = []
    registrations: list[Registration] = []
    ended, taking = 0, True
    for number in count(1):
        call = ExchangeCall(
            worker=name,
            number=number,
            last_answered=number - 1,
            limits=limits,
            purge=Purge(before, running and number == 1),
            writes=[write for write, _ in writes],
            registrations=registrations,
            taking=taking,
        )
        result = await exchange(call, [part for _, parts in writes for part in parts])
        if not taking:
            break
        writes = [_ended(taken, failure) for taken in result.taken]
        registrations = [registration_of(entry, read_entry(entry)) for entry in result.unregistered]
        ended += len(writes)
        taking = bool(writes) or any(entry_time(each.entry) <= before for each in registrations)
    return ended


def _ended(taken: TakenRequest, failure: RequestError | None) -> PendingWrite:
    """Returns the write that fails a request, or cancels it with the text that it has so far."""
    delivery = QueueDelivery(taken, read_entry(taken.entry), lambda _: None)
    text = "".join(chunk.delta for chunk in delivery.sent if not chunk.index)
    reply = Reply(text=text, finish_reason="cancelled", usage=Usage(0, 0, 0))
    fill_from_request(delivery.incoming, reply)
    if failure and not taken.record.cancelled:
        reply = failed(delivery.incoming, reply, failure)
    delivery.finish(reply)
    pending_write = delivery.pending_write()
    pending_write.write.force = True
    return pending_write
