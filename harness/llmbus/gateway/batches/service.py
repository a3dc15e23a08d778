"""Claims open batches, in the background of any gateway."""

import asyncio
import contextlib
import logging
import time

from llmbus.client import BusError, LlmbusError
from llmbus.concurrency import cancel_all
from llmbus.gateway.batches.files import Files
from llmbus.gateway.batches.queues import LacksQueue
from llmbus.gateway.batches.runner import Overtaken, Run, reason_to_stop
from llmbus.gateway.batches.store import Batches
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import Models

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 4  # in one gateway
_LOOK_SECONDS = 1


class BatchService:
    def __init__(self, models: Models, batches: Batches, files: Files) -> None:
        self._parts = models, batches, files
        self._batches = batches
        self._queues = set(models.clients)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._passed_over: set[str] = set()  # batches that need a queue which is not here

    async def run(self) -> None:
        try:
            while True:
                # Also where an ACL allows no batches: the routes say so to whoever tries.
                with contextlib.suppress(BusError):
                    await self._claim_some()
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            await cancel_all(list(self._running.values()))

    async def _claim_some(self) -> None:
        self._running = {name: task for name, task in self._running.items() if not task.done()}
        names = await self._batches.open.names()
        self._passed_over.intersection_update(names)
        for name in names:
            is_due = name not in self._running and await self._is_due(name)
            if is_due and await self._batches.claim(name):
                self._running[name] = asyncio.create_task(self._work_on(name))

    async def _is_due(self, name: str) -> bool:
        """One that is to end need not wait for its turn."""
        try:
            batch = await self._batches.get(name)
        except ApiError as error:  # it is gone, or a newer gateway's
            if error.status == 404:
                await self._batches.open.remove(name)
            return False
        if not self._queues.issuperset(batch.queues or ()):
            self._pass_over(name)
        if name in self._passed_over:  # at its expiry it must end, whoever is left
            return time.time() > batch.expires_at
        return len(self._running) < _BATCHES_AT_ONCE or reason_to_stop(batch) is not None

    def _pass_over(self, name: str) -> None:
        if name not in self._passed_over:
            log.warning("leaving %s for a gateway that has its queues", name)
            self._passed_over.add(name)

    async def _work_on(self, name: str) -> None:
        """Whatever goes wrong, the lease lapses and some gateway goes on from the last commit."""
        try:
            batch = await self._batches.get(name)
            if not batch.has_ended:
                await Run(batch, *self._parts).to_the_end()
            await self._batches.open.remove(name)
        except LacksQueue:
            self._pass_over(name)
        except (Overtaken, LlmbusError) as error:
            log.warning("leaving %s for now: %s", name, str(error) or "another gateway has it")
        except Exception:
            log.exception("working on %s failed", name)
