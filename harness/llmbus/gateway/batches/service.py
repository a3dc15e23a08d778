"""The background task of every gateway that claims open batches and runs them."""

import asyncio
import contextlib
import logging
import time

from llmbus.client import BusError, LlmbusError
from llmbus.concurrency import cancel_all
from llmbus.gateway.attachments import Attachments
from llmbus.gateway.batches.files import FileStore
from llmbus.gateway.batches.queues import MissingQueueError
from llmbus.gateway.batches.runner import BatchRunner, TakenOverError, reason_to_stop
from llmbus.gateway.batches.store import BatchStore
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import ModelRegistry

log = logging.getLogger(__name__)

_BATCHES_AT_ONCE = 4  # This limit is for each gateway.
_POLL_SECONDS = 1


class BatchService:
    """Polls for batches whose lease is free, and starts a `BatchRunner` for each that it claims."""

    def __init__(
        self, models: ModelRegistry, attachments: Attachments, batches: BatchStore, files: FileStore
    ) -> None:
        self._runner_arguments = models, attachments, batches, files
        self._batches = batches
        self._models = models
        self._running: dict[str, asyncio.Task[None]] = {}
        self._skipped: set[str] = set()  # These batches need a queue that this gateway lacks.
        self._queues: set[str] = set()

    async def run(self) -> None:
        try:
            while True:
                # An ACL that forbids batches ends up here too. The routes report that to callers.
                with contextlib.suppress(BusError):
                    await self._claim_some()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            await cancel_all(list(self._running.values()))

    async def _claim_some(self) -> None:
        self._running = {name: task for name, task in self._running.items() if not task.done()}
        names = await self._batches.open.names()
        self._skipped.intersection_update(names)
        await self._models.clients.find_new()
        if self._queues != self._models.clients.keys():
            self._queues, self._skipped = set(self._models.clients), set()
        for name in names:
            is_due = name not in self._running and await self._is_due(name)
            if is_due and await self._batches.claim(name):
                self._running[name] = asyncio.create_task(self._work_on(name))

    async def _is_due(self, name: str) -> bool:
        """Returns whether to claim the batch now.

        One that must end need not wait for a free slot.
        """
        try:
            batch = await self._batches.get(name)
        except ApiError as error:  # The batch is gone, or a newer release wrote it.
            if error.status == 404:
                await self._batches.open.remove(name)
            return False
        if not self._queues.issuperset(batch.queues or ()):
            self._skip(name)
        if name in self._skipped:  # At its expiry it must end, whichever gateway is left.
            return time.time() > batch.expires_at
        return len(self._running) < _BATCHES_AT_ONCE or reason_to_stop(batch) is not None

    def _skip(self, name: str) -> None:
        if name not in self._skipped:
            log.warning("leaving %s for a gateway that has its queues", name)
            self._skipped.add(name)

    async def _work_on(self, name: str) -> None:
        """Runs a batch. After any failure its lease lapses, and some gateway resumes it."""
        try:
            batch = await self._batches.get(name)
            if not batch.has_ended:
                await BatchRunner(batch, *self._runner_arguments).run_to_end()
            await self._batches.open.remove(name)
        except MissingQueueError:
            self._skip(name)
        except (TakenOverError, LlmbusError) as error:
            log.warning("leaving %s for now: %s", name, str(error) or "another gateway has it")
        except Exception:
            log.exception("working on %s failed", name)
