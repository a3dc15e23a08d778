"""Runs a back end on a thread of its own, so that a step never blocks the event loop."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial

from llmbus.concurrency import together
from llmbus.engine.coalescing import OutputCoalescer
from llmbus.engine.jobs import Backend, Job, Output
from llmbus.protocol import RequestError

# The most jobs of one request that a back end has at once. Without this limit, a back end that
# serves jobs in order would keep other requests waiting for all of them.
_MAX_JOBS_PER_REQUEST = 64


class Engine:
    """The worker's asynchronous handle on a back end, like vLLM's `AsyncLLM`.

    The event loop queues commands to add and abort jobs. The model thread runs them between steps,
    and sends each step's outputs back to the loop.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Job, asyncio.Queue[Output]] = {}  # only the event loop uses this
        self._outputs = OutputCoalescer(self._pass_on)
        self._active: set[Job] = set()  # only the model thread uses this
        self._step_began: float | None = None
        self._failure: asyncio.Future[None] = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    async def run(self, job: Job) -> AsyncGenerator[Output]:
        """Yields the job's outputs. Closing the generator aborts the job."""
        outputs: asyncio.Queue[Output] = asyncio.Queue()
        self._listeners[job] = outputs
        self._commands.put(partial(self._add, job))
        has_ended = False
        try:
            while not has_ended:
                output = await outputs.get()
                has_ended = output.last
                if output.error:
                    raise output.error.copy()
                yield output
        finally:
            del self._listeners[job]
            if not has_ended:
                self._commands.put(partial(self._abort, job))

    async def run_all(self, jobs: Sequence[Job]) -> list[list[Output]]:
        """Runs the jobs of one request to their ends, and returns each job's outputs."""
        results: list[list[Output]] = [[] for _ in jobs]
        left = iter(zip(jobs, results, strict=True))

        async def collect() -> None:
            for job, result in left:
                async with contextlib.aclosing(self.run(job)) as outputs:
                    result += [output async for output in outputs]

        await together([collect() for _ in jobs[:_MAX_JOBS_PER_REQUEST]])
        return results

    async def watch(self, step_timeout: float) -> None:
        """Runs until the model fails or a step exceeds `step_timeout`, and then raises."""
        while not self._failure.done():
            await asyncio.wait([self._failure], timeout=min(1, step_timeout))
            began = self._step_began
            if began is not None and time.monotonic() - began > step_timeout:
                raise TimeoutError(f"one step has taken over {step_timeout:g} s (--step-timeout)")
        self._failure.result()

    def stop(self) -> None:
        """Ends the model thread. It waits for the step in progress, but not for one that hangs."""
        self._commands.put(None)
        self._thread.join(timeout=5)

    def _pass_on(self, output: Output) -> None:
        if listener := self._listeners.get(output.job):
            listener.put_nowait(output)

    # The methods below run on the model thread.

    def _run(self) -> None:
        try:
            while self._run_commands():
                self._step_began = time.monotonic()
                outputs = self._backend.step()
                self._step_began = None
                self._active.difference_update(out.job for out in outputs if out.last)
                if outputs:
                    self._call_on_loop(self._outputs.add, outputs)
        except BaseException as error:
            self._call_on_loop(self._failure.set_exception, error)

    def _run_commands(self) -> bool:
        """Runs the queued commands, and blocks for more while idle. Returns False on `stop`."""
        while not (self._active and self._commands.empty()):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _add(self, job: Job) -> None:
        try:
            self._backend.add(job)
            self._active.add(job)
        except RequestError as error:
            self._call_on_loop(self._outputs.add, [Output(job, error=error.copy())])

    def _abort(self, job: Job) -> None:
        if job in self._active:
            self._active.remove(job)
            self._backend.abort(job)

    def _call_on_loop(self, callback: Callable[..., None], argument: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            self._loop.call_soon_threadsafe(callback, argument)
