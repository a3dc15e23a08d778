"""A worker's life: it loads the model, serves its transports, and stops without losing a request.

`llmbus serve` runs one `Worker`. This is where the model, the handler and the transports meet.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from redis.exceptions import NoPermissionError

from llmbus.backends.interface import AnyModel, Model
from llmbus.concurrency import cancel_all, in_own_thread
from llmbus.engine.model_thread import Engine
from llmbus.engine.stats import KeepsStats
from llmbus.protocol import LlmbusError, RequestError, StartupError
from llmbus.redis.blobs import Blobs
from llmbus.redis.connections import (
    REDIS_ERRORS,
    Backoff,
    connect,
    permanent_problem,
    without_secrets,
)
from llmbus.redis.keys import Keys
from llmbus.redis.queue_list import list_queue
from llmbus.redis.safety import check_eviction, durability
from llmbus.settings import DEFAULT_QUEUE, Settings
from llmbus.text.compat.catalog import load_catalog
from llmbus.tools.plugins import find_plugins
from llmbus.tools.pool import ToolPool
from llmbus.tracing import configured_tracer
from llmbus.transport.channel_conflicts import check_channel
from llmbus.transport.plain import PlainMessages
from llmbus.transport.pubsub import PubSubTransport
from llmbus.transport.queue import Handback, QueueTransport
from llmbus.worker.generate.tasks import GenerationTasks
from llmbus.worker.handler import Handler
from llmbus.worker.identity import identity
from llmbus.worker.monitoring import Monitor
from llmbus.worker.retrieval import RetrievalTasks
from llmbus.worker.work import ModelTasks

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 2
_LISTING_SECONDS = 10
_SHUTDOWN_SECONDS = 3  # each stage of a shutdown waits this long for Redis, which may be down


@dataclass(frozen=True)
class _Transports:
    """A worker's running transports and their tasks, with the stages of shutting them down.

    The queue and its two tasks are None for a worker that serves only pub/sub.
    """

    pubsub: PubSubTransport
    queue: QueueTransport | None
    subscribing: asyncio.Task[None]
    awaiting_entries: asyncio.Task[None] | None
    exchanging: asyncio.Task[None] | None

    def stop_taking(self, outcome: Handback, *, everything: bool) -> None:
        """Takes no more from the queue, and hands requests back (`QueueTransport.hand_back`)."""
        if self.queue and self.awaiting_entries:
            self.awaiting_entries.cancel()
            self.queue.hand_back(outcome, everything=everything)

    async def leave(self) -> None:
        """Returns once the queue has everything back, and every other request has its reply."""
        self.subscribing.cancel()
        if self.queue and self.exchanging:
            await self.queue.finished()
            self.queue.leave()
            # What the queue has already stored outlives this worker, even if Redis is down.
            await asyncio.wait([self.exchanging], timeout=_SHUTDOWN_SECONDS)
            if self.queue.is_forwarding:
                await asyncio.wait([self.exchanging])
            self.exchanging.cancel()
        await self.pubsub.finished()
        await self.pubsub.outbox.emptied()

    async def abandon(self, failure: RequestError) -> None:
        """Returns the queue's requests at once, and answers all others with `failure`."""
        self.stop_taking("crashed" if failure.code == "internal" else "returned", everything=True)
        self.pubsub.give_up(failure)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_SECONDS):
                await self.leave()


@dataclass(frozen=True)
class _QueueRedis:
    """The connections to a queue's Redis, and the checks that it must pass to be served."""

    channels: Any  # for pub/sub
    commands: Any  # for everything else
    keys: Keys
    settings: Settings

    async def check(self) -> None:
        """Raises StartupError if Redis evicts keys, or another queue listens on the channel.

        A Redis that is not up yet passes.
        """
        if not self.settings.allow_eviction:
            await check_eviction(self.commands)
        await self.check_channel()

    async def check_channel(self) -> None:
        await check_channel(self.channels, self.commands, self.keys, self.settings.redis_in)

    async def serve(self, queue: QueueTransport) -> None:
        """Waits for Redis, checks it, and runs the queue.

        The checks are repeated here, since Redis may have come up only after the worker.
        """
        backoff = Backoff(self.commands, "to reach the queue")
        while True:
            try:
                await self.commands.ping()
                break
            except REDIS_ERRORS as error:
                await backoff.wait(error)
        backoff.recovered()
        await self.check()
        log.info("Redis's durability: %s", await durability(self.commands))
        await queue.run()


class Worker:
    """One model behind Redis.

    `run` serves until `stop` is called, and raises if the worker cannot go on.
    """

    def __init__(self, settings: Settings, load: Callable[[Settings], AnyModel]) -> None:
        self._settings = settings
        self._load = load
        self._stopping = asyncio.Event()
        self._giving_up = asyncio.Event()
        self._tasks: list[asyncio.Task[Any]] = []
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transports: _Transports | None = None
        self.monitor = Monitor()

    def stop(self) -> None:
        """Begins a graceful stop. A second call gives up on the requests that are still running."""
        (self._giving_up if self._stopping.is_set() else self._stopping).set()

    def retire(self) -> None:
        """Takes no more from the queue, and stops once the requests that it has are answered."""

        async def finish() -> None:
            if self._transports and (queue := self._transports.queue):
                await queue.finish_running()
            self._stopping.set()

        log.info("stopping once the running requests have ended")
        self._spawn(finish())

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            self._spawn(self._start(cleanup))
            failure = RequestError("internal", "the worker failed; try again")
            try:
                await self._wait(self._stopping.wait())
                if self._transports:
                    await self._drain(self._transports)
                failure = RequestError("overloaded", "the worker is stopping; try again")
            finally:
                if self._transports:
                    await self._transports.abandon(failure)
                await cancel_all(self._tasks)

    async def _start(self, cleanup: contextlib.AsyncExitStack) -> None:
        """Connects, loads the model and starts the transports. `cleanup` collects what to close."""
        settings, began = self._settings, time.monotonic()
        # Everything that can be checked quickly is checked before the model loads.
        keys = Keys(settings.queue) if settings.queue else None
        catalog = load_catalog(settings.templates_from)
        if settings.prompt_template not in ("auto", "raw"):
            catalog.prompt_template(settings.prompt_template)
        tools = ToolPool(find_plugins(settings.with_plugins), settings, settings.redis_password)
        cleanup.push_async_callback(tools.close)
        channels, commands = (
            connect(settings.redis_address, settings.redis_password, one_node=one_node)
            for one_node in (True, False)
        )
        for client in (channels, commands):
            cleanup.push_async_callback(client.aclose)
        await _check_login(channels)
        queue_redis = _QueueRedis(channels, commands, keys, settings) if keys else None
        if queue_redis:
            await queue_redis.check()
        if settings.metrics_port:
            server = await self.monitor.listen(settings.metrics_host, settings.metrics_port)
            cleanup.callback(server.close)

        if tracer := configured_tracer("llmbus-worker"):
            self.monitor.tracer = tracer
            cleanup.callback(tracer.close)

        log.info("loading %s", settings.model)
        model = await in_own_thread(lambda: self._load(settings))
        engine = Engine(model.backend)
        cleanup.callback(engine.stop)
        if isinstance(model.backend, KeepsStats):
            self.monitor.watch_engine(model.backend.stats)
        self._spawn(self._watch(engine))
        blobs = Blobs(commands, keys or Keys(DEFAULT_QUEUE))
        model_tasks: ModelTasks
        if isinstance(model, Model):
            model_tasks = GenerationTasks(settings, model, catalog, engine, tools, blobs)
        else:
            model_tasks = RetrievalTasks(settings, model, engine)
        cleanup.push_async_callback(model_tasks.close)
        handler = Handler(settings, model_tasks, self.monitor)

        plain = None
        if settings.message_format == "plain":
            sees = "image" in model_tasks.describe().get("inputs", ())
            plain = PlainMessages(model_tasks.tasks, settings.image_prompt, sees=sees)

        queue = awaiting_entries = exchanging = None
        if queue_redis:
            queue = QueueTransport(
                commands, queue_redis.keys, settings, handler.serve, lambda: self._describe(handler)
            )
            exchanging = self._spawn(queue_redis.serve(queue))
            awaiting_entries = self._spawn(queue.await_entries())
            self._spawn(queue.await_signals())
            self._spawn(_stay_listed(commands, queue_redis.keys, queue))
        pubsub = PubSubTransport(channels, settings, handler.serve, queue, plain)
        self._spawn(pubsub.outbox.run())
        self._spawn(_sweep(blobs, has_queue=bool(queue)))
        subscribing = self._spawn(_subscribe(pubsub, queue))
        self._observe(pubsub, queue)
        self._spawn(self._announce(began, queue_redis))
        self._transports = _Transports(pubsub, queue, subscribing, awaiting_entries, exchanging)

    def _observe(self, pubsub: PubSubTransport, queue: QueueTransport | None) -> None:
        """Tells the monitor how to read the transports' readiness and depth."""

        def is_ready() -> bool:
            connected = queue is None or queue.connected
            return connected and pubsub.subscriber.is_ready and not self._stopping.is_set()

        self.monitor.is_ready = is_ready
        self.monitor.gauge(
            "queue_depth",
            "Requests waiting in the whole queue",
            lambda: queue.waiting if queue else 0,
        )
        self.monitor.gauge(
            "channel_depth", "Pub/sub requests waiting in this worker", lambda: pubsub.waiting
        )

    async def _announce(self, began: float, queue_redis: _QueueRedis | None) -> None:
        """Logs that the worker is ready, once it is."""
        while not self.monitor.is_ready():
            await asyncio.sleep(0.02)
        if queue_redis:
            await (
                queue_redis.check_channel()
            )  # another queue's worker may have started at the same time
        settings = self._settings
        log.info(
            "ready after %.1f s at %s: %s -> %s%s",
            time.monotonic() - began,
            without_secrets(settings.redis_address),
            settings.redis_in,
            settings.redis_out,
            f", queue {settings.queue}" if settings.queue else "",
        )

    def _describe(self, handler: Handler) -> dict[str, Any]:
        """Returns the description of this worker that its heartbeats carry."""
        return handler.info() | {
            "identity": identity(self._settings),
            "named": bool(self._settings.served_model_name),
            "running": self.monitor.running_now,
            "served": self.monitor.served,
        }

    async def _watch(self, engine: Engine) -> None:
        """Fails the worker if the model's thread dies, or a step takes over --step-timeout."""
        try:
            await engine.watch(self._settings.step_timeout)
        except Exception as error:
            log.error("the model failed", exc_info=not isinstance(error, TimeoutError))
            raise LlmbusError(f"the model failed: {error}") from None

    async def _drain(self, transports: _Transports) -> None:
        """Hands requests back or finishes them, until --drain-timeout or a second `stop`."""
        log.info("stopping; a second signal gives up on running requests")
        deadline = time.monotonic() + self._settings.drain_timeout
        transports.stop_taking("returned", everything=False)
        await self._wait(transports.pubsub.subscriber.stop(), seconds=_SHUTDOWN_SECONDS)
        seconds = max(0, deadline - time.monotonic())
        await self._wait(transports.leave(), self._giving_up.wait(), seconds=seconds)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Runs `work` in the background. If it fails, so does the worker."""

        def report(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self.failure.done():
                self.failure.set_exception(error)

        task = asyncio.create_task(work)
        task.add_done_callback(report)
        self._tasks.append(task)
        return task

    async def _wait(self, *work: Coroutine[Any, Any, Any], seconds: float | None = None) -> None:
        """Waits for the first of `work` to end, or for the worker to fail."""
        waiting = [self.failure, *map(self._spawn, work)]
        await asyncio.wait(waiting, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if self.failure.done():
            self.failure.result()


async def _sweep(blobs: Blobs, *, has_queue: bool) -> None:
    """Deletes spent blobs for as long as the worker runs. The transports report any outage.

    A worker without a queue touches no key until a request has brought a file.
    """
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        try:
            if has_queue or blobs.were_used:
                await blobs.sweep()
        except NoPermissionError:  # Such a user cannot have stored or read any.
            return
        except REDIS_ERRORS as error:
            log.debug("blobs are left for now: %s", error)


async def _stay_listed(redis: Any, keys: Keys, queue: QueueTransport) -> None:
    """Keeps the queue in the list that gateways and `llmbus status` read, also after data loss."""
    await queue.joined.wait()
    while True:
        try:
            await list_queue(redis, keys.queue)
        except REDIS_ERRORS as error:
            log.debug("the queue is not listed for now: %s", error)
        await asyncio.sleep(_LISTING_SECONDS)


async def _subscribe(pubsub: PubSubTransport, queue: QueueTransport | None) -> None:
    """Runs the subscriber once the queue has admitted the worker, and it may be elected."""
    if queue:
        await queue.joined.wait()
    await pubsub.subscriber.run()


async def _check_login(redis: Any) -> None:
    """Raises StartupError if Redis refuses this worker.

    A server that is not up yet passes, since the transports wait for it.
    """
    try:
        await redis.ping()
    except REDIS_ERRORS as error:
        if problem := permanent_problem(error):
            raise StartupError(problem) from None
