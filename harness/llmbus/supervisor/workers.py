"""One listed model and its worker's process, from a start to the end of that process."""

import contextlib
import logging
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from llmbus.client.status import Status, WorkerStatus
from llmbus.redis.keys import Keys
from llmbus.retrying import retry_delay
from llmbus.supervisor.policy import Residence
from llmbus.supervisor.processes import WorkerLog
from llmbus.supervisor.survey import Survey

log = logging.getLogger(__name__)

_RUNTIME_BYTES = 500 << 20  # Python, torch and the start of a KV cache take this beside weights.
_MOST_KILLED_LOADS = 3
_HEALTHY_SECONDS = 60  # A worker that has lasted this long starts its backoff afresh.
_SKIPPED_DELAYS, _LONGEST_DELAY = 5, 10  # The first delay is about half a second.

# It takes a worker's flags and the label of its log.
Launch = Callable[[Sequence[str], str], tuple[subprocess.Popen[bytes], WorkerLog]]


@dataclass(frozen=True)
class ListedModel:
    """A model that `llmbus up` may load."""

    names: list[str]  # The first is the one that it is served under.
    label: str  # This is its shortest name, for the log.
    queue: str
    flags: list[str]  # These are all the arguments of its `llmbus serve`.
    survey: Survey


class SupervisedWorker:
    def __init__(self, model: ListedModel, launch: Launch) -> None:
        self.model = model
        self.keys = Keys(model.queue)
        self.residence = Residence(needs=model.survey.weight_bytes + _RUNTIME_BYTES)
        self.load_error: str | None = None  # The queue's requests are still to be failed with this.
        self.entries = 0  # how many its queue had when that was last read
        self._launch = launch
        self._running: tuple[subprocess.Popen[bytes], WorkerLog] | None = None
        self._names: list[str] = []  # how the name of each of its processes begins
        self._failures = self._killed_loads = self._served = 0

    @property
    def state(self) -> str:
        residence = self.residence
        if residence.phase == "unloaded" and residence.wanted_since is not None:
            return "restarting" if self._failures else "waiting for memory"
        return residence.phase

    def is_own(self, worker: WorkerStatus) -> bool:
        """Returns whether that is this worker or an earlier one."""
        return worker.name.startswith(tuple(self._names))

    def start(self, now: float) -> None:
        self._running = self._launch(self.model.flags, f"[{self.model.label}] ")
        self._names.append(f"{socket.gethostname()}-{self._running[0].pid}-")
        residence = self.residence
        residence.phase, residence.started_at, residence.wanted_since = "loading", now, None

    def retire(self) -> None:
        """Has the worker finish the requests that it is running, and exit."""
        self._send(signal.SIGUSR2)

    def stop(self) -> None:
        """Has the worker hand its requests back to the queue, and exit."""
        self._send(signal.SIGTERM)

    def observe(self, status: Status, now: float) -> None:
        """Reads the worker's heartbeat, which also shows the requests that came by pub/sub."""
        assert self._running
        residence, pid = self.residence, self._running[0].pid
        with contextlib.suppress(psutil.Error):
            residence.takes = psutil.Process(pid).memory_info().rss
        for own in (each for each in status.workers if each.name.startswith(self._names[-1])):
            if residence.phase == "loading":
                residence.phase, residence.ready_at, residence.used_at = "ready", now, now
                self._killed_loads = 0
            if own.running or own.served != self._served:
                residence.used_at, self._served = now, own.served

    def reap(self, now: float) -> None:
        """If the process has ended, settles what follows: nothing, a restart or an error."""
        if not self._running or (status := self._running[0].poll()) is None:
            return
        residence, output, label = self.residence, self._running[1], self.model.label
        output.finish()
        phase, self._running = residence.phase, None
        residence.phase, residence.takes, residence.is_busy = "unloaded", 0, False
        if phase == "stopping" or status == 0:
            self._failures = 0
            return
        if phase == "ready" and now > residence.ready_at + _HEALTHY_SECONDS:
            self._failures = 0
        delay = retry_delay(_SKIPPED_DELAYS + self._failures, _LONGEST_DELAY)
        residence.not_before, self._failures = now + delay, self._failures + 1
        cause = output.last_error() if status > 0 else f"it was killed by signal {-status}"
        self._killed_loads += phase == "loading" and status < 0
        if phase == "loading" and (status > 0 or self._killed_loads >= _MOST_KILLED_LOADS):
            hint = ", most often for lack of memory; try --bits 4" * (status == -signal.SIGKILL)
            self.load_error, self._killed_loads = f"{label} did not start: {cause}{hint}", 0
        else:
            log.warning("%s has died (%s), and starts again in %.1f s", label, cause, delay)
            residence.wanted_since = now

    def _send(self, number: int) -> None:
        if self._running:
            self._running[0].send_signal(number)
            self.residence.phase = "stopping"
