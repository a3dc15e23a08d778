"""Watches background responses, so that none depends on a caller to be stored or begun again."""

import asyncio
import contextlib
import logging

from llmbus.client import BusError, LlmbusError, Reply
from llmbus.client.relay import Relay
from llmbus.client.streams import last
from llmbus.concurrency import cancel_all
from llmbus.gateway.errors import ApiError
from llmbus.gateway.responses import store
from llmbus.gateway.responses.background import open_responses
from llmbus.gateway.responses.stored_events import so_far

log = logging.getLogger(__name__)

_AT_ONCE = 1000  # of one queue; the oldest, since those end first
_LOOK_SECONDS = 30  # between looks at whether a response that has not ended is still there


async def collect_responses(client: Relay) -> None:
    index, tasks = open_responses(client), dict[str, asyncio.Task[None]]()
    try:
        while True:
            # Also where an ACL allows no responses: the routes say so to whoever tries.
            with contextlib.suppress(BusError):
                names = set(await index.names(_AT_ONCE))
                over = [name for name, task in tasks.items() if task.done() or name not in names]
                await cancel_all([tasks.pop(name) for name in over])
                for name in names - tasks.keys():
                    tasks[name] = asyncio.create_task(_watch(client, name))
            await asyncio.sleep(1)
    finally:
        await cancel_all(list(tasks.values()))


async def _watch(client: Relay, name: str) -> None:
    """After a failure it is tried again, here or by another gateway."""
    try:
        await _collect(client, name)
        await open_responses(client).remove(name)
        return
    except LlmbusError as error:
        log.info("leaving %s for now: %s", name, error)
    except Exception:
        log.exception("collecting %s failed", name)
    await asyncio.sleep(_LOOK_SECONDS)


async def _collect(client: Relay, name: str) -> None:
    try:
        while stored := await store.read(client, name):
            events = await so_far(stored)
            if stored.record.reply:
                # The gateway that stored the result may have died before it did this.
                await stored.forget_replies()
                return
            if events and isinstance(events[-1], Reply):
                raise BusError("Redis did not take its result")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await last(client.follow(stored.record.request_id()))
    except ApiError as error:
        if error.status != 404:
            raise
