"""A worker's life: start, serve, and stop without losing a request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from llmbus.backends.choose import load_model
from llmbus.backends.interface import AnyModel, Model
from llmbus.concurrency import cancel_all, in_own_thread
from llmbus.engine.model_thread import Engine
from llmbus.protocol import LlmbusError, RequestError, StartupError
from llmbus.redis.connections import REDIS_ERRORS, Backoff, connect, refusal, without_secrets
from llmbus.redis.keys import Keys
from llmbus.redis.safety import check_eviction, durability
from llmbus.settings import Settings
from llmbus.text.compat.catalog import load_catalog
from llmbus.tools.plugins import find_plugins
from llmbus.tools.pool import ToolPool
from llmbus.transport.channels import check_channel
from llmbus.transport.pubsub import PubSubTransport
from llmbus.transport.queue import Handback, QueueTransport
from llmbus.worker.generate.tasks import Generation
from llmbus.worker.handler import Handler
from llmbus.worker.identity import identity
from llmbus.worker.monitoring import Monitor
from llmbus.worker.retrieval import Retrieval
from llmbus.worker.work import Abilities

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 3  # for each last word to Redis, which may be down


@dataclass(frozen=True)
class _Transports:
    pubsub: PubSubTransport
    queue: QueueTransport | None
    subscribing: asyncio.Task[None]
    awaiting_entries: asyncio.Task[None] | None
    exchanging: asyncio.Task[None] | None

    def stop_taking(self, outcome: Handback, *, for_good: bool) -> None:
        if self.queue and self.awaiting_entries:
            self.awaiting_entries.cancel()
            self.queue.hand_back(outcome, everything=for_good)

    async def leave(self) -> None:
        """Returns once the queue has everything back, and every other request has its reply."""
        self.subscribing.cancel()
        if self.queue and self.exchanging:
            await self.queue.finished()
            self.queue.leave()
            # What the queue has already stored outlives this worker, even if Redis is down.
            await asyncio.wait([self.exchanging], timeout=_FAREWELL_SECONDS)
            if self.queue.is_forwarding:
                await asyncio.wait([self.exchanging])
            self.exchanging.cancel()
        await self.pubsub.finished()
        await self.pubsub.outbox.emptied()

    async def abandon(self, failure: RequestError) -> None:
        self.stop_taking("crashed" if failure.code == "internal" else "returned", for_good=True)
        self.pubsub.give_up(failure)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self.leave()


@dataclass(frozen=True)
class _Link:
    """A queue's Redis, and what must hold there before the queue is served."""

    channels: Any
    commands: Any
    keys: Keys
    settings: Settings

    async def check(self) -> None:
        """A Redis that is not up yet passes."""
        if not self.settings.allow_eviction:
            await check_eviction(self.commands)
        await self.check_channel()

    async def check_channel(self) -> None:
        await check_channel(self.channels, self.commands, self.keys, self.settings.redis_in)

    async def serve(self, queue: QueueTransport) -> None:
        """Redis may have come up only after the worker, so it is checked again once it answers."""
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
    """`run` serves until `stop` is called, and raises if the worker cannot go on."""

    def __init__(
        self, settings: Settings, load: Callable[[Settings], AnyModel] = load_model
    ) -> None:
        self._settings = settings
        self._load = load
        self._stopping = asyncio.Event()
        self._hurry = asyncio.Event()
        self._tasks: list[asyncio.Task[Any]] = []
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transports: _Transports | None = None
        self.monitor = Monitor()

    def stop(self) -> None:
        """A second call gives up on the requests that are still running."""
        (self._hurry if self._stopping.is_set() else self._stopping).set()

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
        settings, began = self._settings, time.monotonic()
        # Whatever can be found wrong quickly is, before the model loads.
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
        link = _Link(channels, commands, keys, settings) if keys else None
        if link:
            await link.check()
        if settings.metrics_port:
            server = await self.monitor.listen(settings.metrics_host, settings.metrics_port)
            cleanup.callback(server.close)

        log.info("loading %s", settings.model)
        model = await in_own_thread(lambda: self._load(settings))
        engine = Engine(model.backend)
        cleanup.callback(engine.stop)
        self._spawn(self._watch(engine))
        abilities: Abilities
        if isinstance(model, Model):
            abilities = Generation(settings, model, catalog, engine, tools)
        else:
            abilities = Retrieval(settings, model, engine)
        cleanup.push_async_callback(abilities.close)
        handler = Handler(settings, abilities, self.monitor)

        queue = awaiting_entries = exchanging = None
        if link:
            queue = QueueTransport(
                commands, link.keys, settings, handler.serve, lambda: self._describe(handler)
            )
            exchanging = self._spawn(link.serve(queue))
            awaiting_entries = self._spawn(queue.await_entries())
            self._spawn(queue.await_signals())
        pubsub = PubSubTransport(channels, settings, handler.serve, queue)
        self._spawn(pubsub.outbox.run())
        subscribing = self._spawn(_subscribe(pubsub, queue))
        self._observe(pubsub, queue)
        self._spawn(self._announce(began, link))
        self._transports = _Transports(pubsub, queue, subscribing, awaiting_entries, exchanging)

    def _observe(self, pubsub: PubSubTransport, queue: QueueTransport | None) -> None:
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

    async def _announce(self, began: float, link: _Link | None) -> None:
        while not self.monitor.is_ready():
            await asyncio.sleep(0.02)
        if link:
            await link.check_channel()  # another queue's worker may have started at the same time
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
        return handler.info() | {
            "identity": identity(self._settings),
            "named": bool(self._settings.served_model_name),
            "running": self.monitor.running_now,
            "served": self.monitor.served,
        }

    async def _watch(self, engine: Engine) -> None:
        try:
            await engine.watch(self._settings.step_timeout)
        except Exception as error:
            log.error("the model failed", exc_info=not isinstance(error, TimeoutError))
            raise LlmbusError(f"the model failed: {error}") from None

    async def _drain(self, transports: _Transports) -> None:
        log.info("stopping; a second signal gives up on running requests")
        deadline = time.monotonic() + self._settings.drain_timeout
        transports.stop_taking("returned", for_good=False)
        await self._wait(transports.pubsub.subscriber.stop(), seconds=_FAREWELL_SECONDS)
        seconds = max(0, deadline - time.monotonic())
        await self._wait(transports.leave(), self._hurry.wait(), seconds=seconds)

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


async def _subscribe(pubsub: PubSubTransport, queue: QueueTransport | None) -> None:
    """A worker that the queue has not admitted takes no part in the channel's election."""
    if queue:
        await queue.joined.wait()
    await pubsub.subscriber.run()


async def _check_login(redis: Any) -> None:
    """A server that is not up yet is no fault: the transports wait for it."""
    try:
        await redis.ping()
    except REDIS_ERRORS as error:
        if problem := refusal(error):
            raise StartupError(problem) from None
