"""Decides whether a worker may join a queue, which keeps different models off one queue.

Other weights may join only under a name given with --served-model-name, and other embeddings never.
Another model must also wait until the queue's unanswered requests are done.

exchange.lua admits a worker only once that worker has checked itself against every live one, so two
workers that start together cannot both get in. `QueueTransport` hands the script's objections to
`Admission`, and sends its report with the next heartbeat.
"""

import asyncio
import logging
import time
from typing import Any

import msgspec

from llmbus.protocol import StartupError
from llmbus.redis.backlog import read_backlog
from llmbus.redis.keys import Keys
from llmbus.transport.exchange import AdmissionReport, NotAdmittedError, Peer

log = logging.getLogger(__name__)

# A worker with no subscription is dead if it sends no heartbeat for this long. One is due each
# second.
_DEAD_SECONDS = 3.0
_POLL_SECONDS = 0.1


class _Description(msgspec.Struct):
    """The fields of a worker's description of itself that decide who may serve beside it."""

    identity: str = ""
    named: bool = False  # its identity was given with --served-model-name
    source: str = ""
    fingerprint: str = ""  # the oldest workers leave this out
    tasks: list[str] = []
    vector_space: str | None = None  # older workers leave this out


class Admission:
    """One worker's checks of the queue that it asks to join. `report` holds their results."""

    def __init__(self, redis: Any, keys: Keys, description: dict[str, Any]) -> None:
        self.report = AdmissionReport()
        self._redis = redis
        self._keys = keys
        self._own = msgspec.convert(description, _Description)
        self._has_served = False
        self._unread = 0  # how many of the entries that another model left are still to be read
        # For each conflicting worker that may be dead, this has its lease and when that was first
        # seen.
        self._silent: dict[str, tuple[bytes, float]] = {}

    @property
    def is_clearing(self) -> bool:
        """Whether the worker is still reading another model's entries, and must take no request.

        Those requests are cancelled or timed out. But until their cancels have been read too, they
        would be taken for work.
        """
        return self._unread > 0

    def note_read(self, entries: int) -> None:
        """Subtracts the entries that a call of exchange.lua read. If none, it has read them all."""
        self._unread = max(0, self._unread - entries) if entries else 0

    def granted(self) -> None:
        """Clears the report, since a worker whose lease lapses has to be admitted afresh."""
        self.report, self._silent, self._has_served = AdmissionReport(), {}, True

    async def consider(self, obstacle: NotAdmittedError, *, taking: bool) -> None:
        """Checks what the script objected to, and returns when it is worth asking again.

        Raises StartupError if this worker will never be admitted.
        """
        if obstacle.backlog_of is not None:
            backlog = await read_backlog(self._redis, self._keys)
            if backlog.wanted:
                raise self._refusal(_name_conflict(obstacle.backlog_of))
            self.report.spent_until, self._unread = backlog.last.decode(), backlog.spent
        for peer in obstacle.peers:
            other = msgspec.json.decode(peer.description, type=_Description)
            if problem := self._conflict(other, is_shared=taking and bool(peer.is_taking)):
                self._wait_until_dead(peer, problem)
            else:
                self.report.compatible[peer.name.decode()] = True
        if self._silent:
            await asyncio.sleep(_POLL_SECONDS)

    def _conflict(self, other: _Description, *, is_shared: bool) -> str | None:
        """Returns why this worker may not serve beside `other`, or None if it may.

        `is_shared` says that both take requests. A worker that is stopping takes no more, so then
        only the model's name matters.
        """
        own = self._own
        if other.identity != own.identity:
            return _name_conflict(other.identity)
        if not is_shared:
            return None
        is_same = other.fingerprint == own.fingerprint
        if own.vector_space and "embed" in other.tasks:
            fits = other.vector_space == own.vector_space if other.vector_space else is_same
            if not fits:
                return (
                    f"{other.source}, whose embeddings cannot be compared with this worker's; "
                    "choose another --queue, or stop its workers first"
                )
        # A worker that comes back from an outage does not object to its own replacement.
        if is_same or own.named or (other.named and self._has_served):
            return None
        return (
            f"{other.source} with the fingerprint {other.fingerprint}, and this worker's files or "
            f"flags give {own.fingerprint}; choose another --queue, or stop its workers first (to "
            f"replace a model in service, add --served-model-name '{own.identity}')"
        )

    def _wait_until_dead(self, rival: Peer, problem: str) -> None:
        """Reports a conflicting worker as dead once it stays silent, and raises if it is alive.

        A killed worker keeps its lease for a while, and that must not keep its successor out.
        """
        name = rival.name.decode()
        lease, since = self._silent.get(name, (rival.lease, None))
        if rival.is_subscribed or rival.lease != lease:
            raise self._refusal(problem)
        if since is None:
            log.info("waiting to see whether the worker %s is still alive", name)
            self._silent[name] = lease, time.monotonic()
        elif time.monotonic() > since + _DEAD_SECONDS:
            self.report.dead[name] = lease.decode()

    def _refusal(self, problem: str) -> StartupError:
        return StartupError(f"queue {self._keys.queue} serves {problem}")


def _name_conflict(name: str) -> str:
    return (
        f"{name}; choose another --queue, or let its requests finish and stop its workers first "
        "(to replace a model in service, give the new one that name with --served-model-name)"
    )
