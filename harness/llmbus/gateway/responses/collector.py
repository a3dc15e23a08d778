"""Watches background responses, so that each is stored or restarted even if nobody reads it."""

import asyncio
import contextlib
import logging

from llmbus.client import BusError, LlmbusError, Reply
from llmbus.client.raw import RawClient
from llmbus.client.streams import final_reply
from llmbus.concurrency import cancel_all
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import ModelRegistry
from llmbus.gateway.responses import store
from llmbus.gateway.responses.background import open_responses
from llmbus.gateway.responses.stored_events import so_far

log = logging.getLogger(__name__)

_MAX_WATCHED = 1000  # Only the oldest responses of a queue are watched, since those end first.
_RECHECK_SECONDS = 30  # An unfinished response is checked this often, in case it has gone.


async def collect_responses(models: ModelRegistry) -> None:
    """Watches each of the gateway's queues, those that appear later too."""
    tasks = dict[str, asyncio.Task[None]]()
    try:
        while True:
            await models.clients.find_new()
            for queue in models.clients.keys() - tasks.keys():
                tasks[queue] = asyncio.create_task(_watch_queue(models.clients[queue]))
            await asyncio.sleep(1)
    finally:
        await cancel_all(list(tasks.values()))


async def _watch_queue(client: RawClient) -> None:
    """Keeps a task for each open response of one queue. Every gateway runs this for every queue."""
    index, tasks = open_responses(client), dict[str, asyncio.Task[None]]()
    try:
        while True:
            # An ACL that forbids responses ends up here too. The routes report that to callers.
            with contextlib.suppress(BusError):
                names = set(await index.names(_MAX_WATCHED))
                over = [name for name, task in tasks.items() if task.done() or name not in names]
                await cancel_all([tasks.pop(name) for name in over])
                for name in names - tasks.keys():
                    tasks[name] = asyncio.create_task(_watch(client, name))
            await asyncio.sleep(1)
    finally:
        await cancel_all(list(tasks.values()))


async def _watch(client: RawClient, name: str) -> None:
    """Collects one response. After a failure it pauses, and then any gateway may try again."""
    try:
        await _collect(client, name)
        await open_responses(client).remove(name)
        return
    except LlmbusError as error:
        log.info("leaving %s for now: %s", name, error)
    except Exception:
        log.exception("collecting %s failed", name)
    await asyncio.sleep(_RECHECK_SECONDS)


async def _collect(client: RawClient, name: str) -> None:
    """Returns once the response's result is in its record, or the response has gone."""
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
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await final_reply(client.follow(stored.record.request_id()))
    except ApiError as error:
        if error.status != 404:
            raise
