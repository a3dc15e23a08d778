"""Decides whether a worker may join a queue, so that no caller gets answers from two models.

The script admits a worker only if every live one has been vetted here. So two workers that start
together cannot both get in.
"""

import asyncio
import logging
import time
from typing import Any

import msgspec

from llmbus.protocol import StartupError
from llmbus.redis.backlog import read_backlog
from llmbus.redis.keys import Keys
from llmbus.transport.exchange import NotAdmittedError, Peer, Vetting

log = logging.getLogger(__name__)

_DEAD_SECONDS = 3.0  # without a subscription or a heartbeat, of which there is one each second
_LOOK_SECONDS = 0.1


class _Description(msgspec.Struct):
    identity: str = ""
    named: bool = False  # by --served-model-name
    source: str = ""
    fingerprint: str = ""  # release cbfc0f1 has none
    tasks: list[str] = []
    vector_space: str | None = None  # release 1d43226 has none


class Admission:
    def __init__(self, redis: Any, keys: Keys, description: dict[str, Any]) -> None:
        self.vetting = Vetting()
        self._redis = redis
        self._keys = keys
        self._own = msgspec.convert(description, _Description)
        self._has_served = False
        self._unread = 0  # of the entries that another model's workers left
        self._silent: dict[str, tuple[bytes, float]] = {}  # a rival's lease, and since when

    @property
    def is_clearing(self) -> bool:
        """Until their cancels are read, another model's requests would be taken for work."""
        return self._unread > 0

    def has_read(self, entries: int) -> None:
        self._unread = max(0, self._unread - entries) if entries else 0

    def granted(self) -> None:
        """It is asked for again whenever this worker's lease has lapsed."""
        self.vetting, self._silent, self._has_served = Vetting(), {}, True

    async def consider(self, obstacle: NotAdmittedError, *, taking: bool) -> None:
        """Returns when it is worth asking again. Raises StartupError if it never will be."""
        if obstacle.backlog_of is not None:
            backlog = await read_backlog(self._redis, self._keys)
            if backlog.wanted:
                raise self._refusal(_another_name(obstacle.backlog_of))
            self.vetting.spent_until, self._unread = backlog.last.decode(), backlog.spent
        for peer in obstacle.peers:
            other = msgspec.json.decode(peer.description, type=_Description)
            if problem := self._conflict(other, is_shared=taking and bool(peer.is_taking)):
                self._outwait(peer, problem)
            else:
                self.vetting.fitting[peer.name.decode()] = True
        if self._silent:
            await asyncio.sleep(_LOOK_SECONDS)

    def _conflict(self, other: _Description, *, is_shared: bool) -> str | None:
        """A worker that is stopping takes no more requests, so only its name matters."""
        own = self._own
        if other.identity != own.identity:
            return _another_name(other.identity)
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

    def _outwait(self, rival: Peer, problem: str) -> None:
        """A killed worker keeps its lease for a while, and must not keep its successor out."""
        name = rival.name.decode()
        lease, since = self._silent.get(name, (rival.lease, None))
        if rival.is_subscribed or rival.lease != lease:
            raise self._refusal(problem)
        if since is None:
            log.info("waiting to see whether the worker %s is still alive", name)
            self._silent[name] = lease, time.monotonic()
        elif time.monotonic() > since + _DEAD_SECONDS:
            self.vetting.dead[name] = lease.decode()

    def _refusal(self, problem: str) -> StartupError:
        return StartupError(f"queue {self._keys.queue} serves {problem}")


def _another_name(name: str) -> str:
    return (
        f"{name}; choose another --queue, or let its requests finish and stop its workers first "
        "(to replace a model in service, give the new one that name with --served-model-name)"
    )
