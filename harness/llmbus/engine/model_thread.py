"""The one thread that owns the model, and the event loop's way to talk to it."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial

from llmbus.concurrency import together
from llmbus.engine.jobs import Backend, Job, Output
from llmbus.protocol import RequestError

_AT_ONCE = 64  # of one request's jobs, which also holds where a back end serves them in order


class Engine:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Job, asyncio.Queue[Output]] = {}  # the event loop's
        self._active: set[Job] = set()  # the model thread's
        self._step_began: float | None = None
        self._failure: asyncio.Future[None] = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    async def run(self, job: Job) -> AsyncGenerator[Output]:
        """Yields the job's outputs. Closing the generator aborts the job."""
        outputs = self._listeners[job] = asyncio.Queue[Output]()
        self._commands.put(partial(self._add, job))
        try:
            while True:
                output = await outputs.get()
                if output.error:
                    raise output.error
                yield output
                if output.last:
                    return
        finally:
            del self._listeners[job]
            self._commands.put(partial(self._abort, job))

    async def run_all(self, jobs: Sequence[Job]) -> list[list[Output]]:
        results: list[list[Output]] = [[] for _ in jobs]
        left = iter(zip(jobs, results, strict=True))

        async def collect() -> None:
            for job, result in left:
                async with contextlib.aclosing(self.run(job)) as outputs:
                    result += [output async for output in outputs]

        await together([collect() for _ in jobs[:_AT_ONCE]])
        return results

    async def watch(self, step_timeout: float) -> None:
        """Never returns; raises once the model has died or hangs."""
        while not self._failure.done():
            await asyncio.wait([self._failure], timeout=min(1, step_timeout))
            began = self._step_began
            if began is not None and time.monotonic() - began > step_timeout:
                raise TimeoutError(f"one step has taken over {step_timeout:g} s (--step-timeout)")
        self._failure.result()

    def stop(self) -> None:
        """Waits for the step in progress, but not for a hung one."""
        self._commands.put(None)
        self._thread.join(timeout=5)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if listener := self._listeners.get(output.job):
                listener.put_nowait(output)

    # From here on, the model thread.

    def _run(self) -> None:
        try:
            while self._obey():
                self._step_began = time.monotonic()
                outputs = self._backend.step()
                self._step_began = None
                self._active.difference_update(out.job for out in outputs if out.last)
                if outputs:
                    self._tell(self._deliver, outputs)
        except BaseException as error:
            self._tell(self._failure.set_exception, error)

    def _obey(self) -> bool:
        """Carries out all commands, and sleeps for more while there is no work."""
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
            self._tell(self._deliver, [Output(job, error=error)])

    def _abort(self, job: Job) -> None:
        if job in self._active:
            self._active.remove(job)
            self._backend.abort(job)

    def _tell(self, callback: Callable[..., None], argument: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed: nobody is left to tell
            self._loop.call_soon_threadsafe(callback, argument)
