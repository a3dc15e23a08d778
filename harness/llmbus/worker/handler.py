"""Serves one request from start to end, and sees that it gets exactly one final message.

The transports hand each `Delivery` to `Handler.serve`. The work itself is done by the worker's
`ModelTasks`: `generate/tasks.py` for a language model, or `retrieval.py` for a pooling model.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from llmbus.protocol import Reply, RequestError, requests
from llmbus.protocol.replies import Failure, Usage
from llmbus.settings import Settings
from llmbus.transport.delivery import Delivery, fill_from_request
from llmbus.worker.generate.progress import Progress
from llmbus.worker.monitoring import Monitor
from llmbus.worker.work import ModelTasks, Work

log = logging.getLogger(__name__)


class Handler:
    """Does what all tasks share: timeouts, cancellation, error replies and metrics."""

    def __init__(self, settings: Settings, model_tasks: ModelTasks, monitor: Monitor) -> None:
        self._settings = settings
        self._model_tasks = model_tasks
        self._monitor = monitor

    async def serve(self, delivery: Delivery) -> None:
        work = Work(delivery, Progress(delivery))
        request = delivery.incoming.request
        with self._monitor.running():
            try:
                reply = await self._answer_in_time(work)
            except RequestError as error:
                # The delivery may hold the error, and the traceback would close a reference cycle.
                error.__traceback__ = error.__context__ = None
                reply = Reply(text="", error=Failure(error.code, error.message))
            except Exception as error:
                log.exception("request %r failed", request.id)
                problem = f"the worker failed on this request ({type(error).__name__}); see its log"
                reply = Reply(text="", error=Failure("internal", problem))

        fill_from_request(delivery.incoming, reply, work.warnings)
        reply.model = self._settings.model_name
        if self._settings.no_history:
            reply.history = reply.turns = None
        self._monitor.finished(work, delivery.finish(reply))

    async def _answer_in_time(self, work: Work) -> Reply:
        """Returns the task's reply, or the partial reply of a request that was cancelled."""
        delivery = work.delivery
        if delivery.incoming.error:
            raise delivery.incoming.error
        try:
            async with _until_interrupted(delivery):
                return await self._answer(work)
        except TimeoutError:
            if delivery.failure:
                raise delivery.failure from None
            if not delivery.interrupted:
                seconds = delivery.incoming.request.timeout
                raise RequestError("timeout", f"no reply within its {seconds:g} s") from None
        if work.so_far:
            reply = await work.so_far()
            reply.finish_reason = "cancelled"
            return reply
        return Reply(text=work.progress.text(0), finish_reason="cancelled", usage=Usage(0, 0, 0))

    async def _answer(self, work: Work) -> Reply:
        task, tasks = work.request.task, self._model_tasks.tasks
        if task == "info":
            return Reply(text="", finish_reason="stop", info=self.info())
        if task not in tasks:
            problem = f"{self._settings.model_name} cannot {task}; it can {', '.join(tasks)}"
            raise RequestError("unsupported", f"{problem}. Send this to another model's queue")
        return await tasks[task](work)

    def info(self) -> dict[str, Any]:
        """Returns the worker's description of itself, which is the answer to the `info` op."""
        settings, own = self._settings, self._model_tasks.describe()
        limits = {
            "max_batch": settings.max_batch,
            "max_waiting": settings.max_waiting,
            "reply_ttl": settings.reply_ttl,
            "max_message_bytes": requests.MAX_MESSAGE_BYTES,
        }
        return {
            "model": settings.model_name,
            "source": settings.model,
            "fingerprint": self._model_tasks.fingerprint,
            "tasks": list(self._model_tasks.tasks),
            **own,
            "limits": own["limits"] | limits,
        }


@asynccontextmanager
async def _until_interrupted(delivery: Delivery) -> AsyncIterator[None]:
    """Raises TimeoutError at the request's deadline, or as soon as it is interrupted."""
    timeout = delivery.incoming.request.timeout
    left = None if timeout is None else delivery.submitted + timeout - time.monotonic()
    if delivery.interrupted or (left is not None and left <= 0):
        raise TimeoutError
    async with asyncio.timeout(left) as scope:
        delivery.on_interrupt = lambda: None if scope.expired() else scope.reschedule(0)
        try:
            yield
        finally:
            delivery.on_interrupt = None
