"""The loop of `llmbus up`: it watches the queues, and starts and stops their workers."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from llmbus.client.status import OnDemand, read_counts, read_status
from llmbus.protocol import RequestError, StartupError
from llmbus.redis.backlog import read_backlog
from llmbus.redis.connections import REDIS_ERRORS, Backoff, server_time
from llmbus.redis.keys import Keys
from llmbus.redis.queue_list import list_queue, listed_queues
from llmbus.settings import RedisSettings
from llmbus.supervisor.policy import decide
from llmbus.supervisor.workers import ListedModel, SupervisedWorker
from llmbus.transport.purging import purge

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_OBSERVE_SECONDS = 1
_RENEW_SECONDS, _NOTICE_MS = 5, 15_000
_STOP_SECONDS = 5  # Workers that are still there after this are killed, which loses nothing either.


class Supervisor:
    def __init__(
        self, redis: Any, workers: Sequence[SupervisedWorker], memory: int, keep_alive: float
    ) -> None:
        self._redis = redis
        self._workers = workers
        self._memory = memory
        self._keep_alive = keep_alive
        self._announced: list[str] = []
        self._renew_at = self._observe_at = 0.0

    async def claim_queues(self, *, is_shared: bool) -> None:
        """Marks each queue as its model's, or raises StartupError if that would strand requests.

        `is_shared` says that other processes may run workers on this Redis.
        """
        if not is_shared:
            await self._check_other_queues()
        for worker in self._workers:
            await self._claim(worker.keys, worker.model, is_shared=is_shared)
        await self._announce(time.monotonic())

    async def run(self, keep_redis_running: Callable[[], None]) -> None:
        backoff = Backoff(self._redis, "to watch the queues")
        while True:
            keep_redis_running()
            try:
                await self._round(time.monotonic())
            except REDIS_ERRORS as error:
                self._renew_at = 0
                await backoff.wait(error)
                continue
            backoff.recovered()
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        """Stops the workers, which hand their requests back for the next start to finish."""
        for worker in self._workers:
            worker.stop()
        with contextlib.suppress(TimeoutError, *REDIS_ERRORS):
            async with asyncio.timeout(_STOP_SECONDS):
                for worker in self._workers:
                    await self._redis.hdel(worker.keys.model, "on_demand")
                while any(worker.residence.phase != "unloaded" for worker in self._workers):
                    await asyncio.sleep(_POLL_SECONDS)
                    for worker in self._workers:
                        worker.reap(time.monotonic())

    async def _check_other_queues(self) -> None:
        """A model's queue depends on the others that are listed, so it may have had another."""
        models = [worker.model for worker in self._workers]
        for queue in set(await listed_queues(self._redis)) - {model.queue for model in models}:
            keys = Keys(queue)
            if count := (await read_backlog(self._redis, keys)).wanted:
                earlier = await self._model_of(keys)
                if any(earlier == model.names[0] for model in models):
                    raise _unfinished(queue, count, earlier, "use another --data-dir")
                log.warning(
                    "%d requests wait on the queue %s for %s, which is not listed",
                    count,
                    queue,
                    earlier,
                )

    async def _claim(self, keys: Keys, model: ListedModel, *, is_shared: bool) -> None:
        if (earlier := await self._model_of(keys)) not in ("", model.names[0]):
            if is_shared and (await read_counts(self._redis, keys)).is_served:
                cure = "stop that first, or give the model another `queue` in --config"
                raise StartupError(f"queue {keys.queue} is served by {earlier}; {cure}")
            if count := (await read_backlog(self._redis, keys)).wanted:
                cure = "end them with `llmbus purge`" if is_shared else "use another --data-dir"
                raise _unfinished(keys.queue, count, earlier, cure)
            # What is left was cancelled or has timed out, and must not begin on this model.
            await purge(self._redis, keys, RedisSettings.reply_ttl, running=True)
        await self._redis.hset(keys.meta, "model", model.names[0])
        # What the last worker said of itself holds only for the same flags.
        flags = hashlib.sha256(msgspec.json.encode(model.flags)).digest()
        if await self._redis.hget(keys.model, "flags") != flags or earlier != model.names[0]:
            await self._redis.hdel(keys.model, "description")
            await self._redis.hset(keys.model, "flags", flags)

    async def _model_of(self, keys: Keys) -> str:
        name: bytes = await self._redis.hget(keys.meta, "model") or b""
        return name.decode()

    async def _round(self, now: float) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for worker in self._workers:
            worker.reap(now)
            if worker.load_error:
                await self._fail_requests(worker, worker.load_error)
            pipeline.xlen(worker.keys.requests)
        if observes := now >= self._observe_at:
            self._observe_at = now + _OBSERVE_SECONDS
        for worker, entries in zip(self._workers, await pipeline.execute(), strict=True):
            await self._look_at(worker, entries, now, observes=observes)
        self._apply_policy(now)
        await self._announce(now)

    async def _look_at(
        self, worker: SupervisedWorker, entries: int, now: float, *, observes: bool
    ) -> None:
        residence = worker.residence
        if residence.phase != "unloaded":
            residence.is_busy = entries > 0
            residence.used_at = now if entries else residence.used_at
            if observes or residence.phase == "loading":
                worker.observe(await read_counts(self._redis, worker.keys), now)
        elif observes or (entries != worker.entries and residence.wanted_since is None):
            if await self._is_wanted(worker, entries):
                residence.wanted_since = residence.wanted_since or now
            elif worker.state == "waiting for memory":  # Its requests have been cancelled.
                residence.wanted_since = None
        worker.entries = entries if residence.phase == "unloaded" else 0

    async def _is_wanted(self, worker: SupervisedWorker, entries: int) -> bool:
        """Requests that were cancelled or have timed out stay in the stream, and load no model."""
        if not entries:
            return False
        status = await read_status(self._redis, worker.keys)
        return bool(status.waiting or status.running)

    def _apply_policy(self, now: float) -> None:
        workers = {worker.residence: worker for worker in self._workers}
        changes = decide(list(workers), self._memory, self._keep_alive, now)
        for residence in changes.unload:
            log.info("unloading %s, which is idle", workers[residence].model.label)
            workers[residence].retire()
        for residence in changes.make_way:
            log.info("unloading %s, since memory is short", workers[residence].model.label)
            residence.needs = residence.memory  # If it came back on the estimate, it would thrash.
            workers[residence].retire()
        for residence in changes.load:
            workers[residence].start(now)

    async def _fail_requests(self, worker: SupervisedWorker, cause: str) -> None:
        """Answers the queue's requests with `cause`, unless another worker can serve them."""
        if all(map(worker.is_own, (await read_counts(self._redis, worker.keys)).workers)):
            failure, seconds = RequestError("internal", cause), RedisSettings.reply_ttl
            count = await purge(self._redis, worker.keys, seconds, running=True, failure=failure)
            log.error("%s (requests failed: %d)", cause, count)
        worker.load_error = None

    async def _announce(self, now: float) -> None:
        """Tells clients that these queues are served although they may have no worker."""
        states = [worker.state for worker in self._workers]
        if states == self._announced and now < self._renew_at:
            return
        until = await server_time(self._redis) + _NOTICE_MS
        for worker, state in zip(self._workers, states, strict=True):
            model = worker.model
            tasks, adapters = list(model.survey.tasks), list(model.survey.adapters)
            notice = OnDemand(
                names=model.names, tasks=tasks, adapters=adapters, state=state, until=until
            )
            await self._redis.hset(worker.keys.model, "on_demand", msgspec.json.encode(notice))
            await list_queue(self._redis, model.queue)
        self._announced, self._renew_at = states, now + _RENEW_SECONDS


def _unfinished(queue: str, count: int, model: str, other_cure: str) -> StartupError:
    problem = f"queue {queue} holds {count:,} unfinished requests for {model}"
    return StartupError(f"{problem}; list the same models again to finish them, or {other_cure}")
