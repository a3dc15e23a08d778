"""The typed side of `exchange.lua`: what a worker sends in one call, and what it gets back."""

import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from redis.exceptions import NoScriptError

from llmbus.protocol import StartupError
from llmbus.protocol.requests import MAX_MESSAGE_BYTES
from llmbus.redis.keys import FORMAT, GROUP, Keys

# Of each kind of item in one call, so that no call holds Redis up or outlasts the socket timeout.
BATCH = 256
BATCH_BYTES = 8 << 20

Outcome = Literal["finished", "returned", "crashed"]


class Limits(Struct):
    lease: int  # milliseconds
    reply_ttl: int  # seconds
    deliveries: int
    waiting: int
    waiting_bytes: int
    message_bytes: int = MAX_MESSAGE_BYTES
    batch: int = BATCH
    batch_bytes: int = BATCH_BYTES


class Vetting(Struct):
    """What a worker has found out about the queue that it asks to join."""

    fitting: dict[str, bool] = {}  # live workers that it may serve beside
    dead: dict[str, str] = {}  # workers that have not renewed these leases
    spent_until: str = "0-0"  # no entry up to this one wants an answer


class Beat(Struct):
    """Joins the queue or stays in it, and stands for the channel or lets go of it."""

    model: str
    description: str
    channel: str
    candidate: bool
    serving: bool
    reclaim: bool
    leaving: bool
    vetting: Vetting


class Write(Struct, omit_defaults=True):
    """A request's progress. The counts of what came before make it safe to repeat."""

    entry: str
    holder: str
    reply: str
    events_before: int
    events: int  # they follow the call as arguments of their own, and then any journal does
    journal_before: int
    journal: bool = False
    outcome: Outcome | None = None
    insists: bool = False  # it was refused once: whatever is in the way of its reply goes


class Addition(Struct, omit_defaults=True):
    number: int  # rises, so that a repeat shows
    channel: str | None = None  # it came by pub/sub, and is answered there
    origin: str | None = None  # the entry that it was before the server lost its data
    published: int | None = None  # chunks that its channel had carried by then
    fingerprint: str | None = None  # of the worker that wrote those


class Arrival(Struct, omit_defaults=True):
    entry: str
    priority: int
    bytes: int
    id: str | None = None
    timeout: int | None = None  # milliseconds
    quick: bool = False  # it needs no room
    cancels: bool = False
    digest: str | None = None


class Purge(Struct):
    """Takes what was submitted before a moment, in order to cancel it."""

    before: int  # the server's milliseconds
    running: bool  # also takes what workers hold away from them


class ExchangeCall(Struct, kw_only=True):
    worker: str
    number: int
    last_answered: int
    limits: Limits
    beat: Beat | Literal[False] = False  # not None, since JSON null is true in Lua
    purge: Purge | Literal[False] = False
    fingerprint: str | Literal[False] = False
    writes: list[Write]
    additions: list[Addition] = []
    arrivals: list[Arrival]
    taking: bool
    room: int = 0
    bars: list[int] = []
    idle: bool = False
    group: str = GROUP
    format: int = FORMAT


class Entry(NamedTuple):
    """Of the requests stream."""

    id: bytes
    size: int  # -1 if someone has deleted it
    format: bytes
    json: bytes | None  # only its two ends, if it is too large


class EntryRecord(Struct):
    """What the queue knows about a request that it hands out."""

    holder: str
    id: str
    origin: str
    reply: str
    age: float  # milliseconds
    alone: bool
    channel: str | None = None
    fingerprint: str | None = None  # of the worker that sent its first chunks
    published: str | None = None  # chunks that were sent, and are gone from Redis
    cancelled: str | None = None
    refusal: Literal["overloaded", "dead"] | None = None


class Taken(NamedTuple):
    record: EntryRecord
    entry: Entry
    journal: bytes
    chunks: list[bytes]


class Answer(NamedTuple):
    forgot: bool  # the server has lost something that it had confirmed
    standing_by: bool  # another worker holds the channel
    rivalled: bool  # a worker with another fingerprint is up
    refused: dict[str, str]  # why Redis did not take these holders' writes
    lost: list[str]  # holders whose request is another worker's now, or has ended
    missing: list[str]  # the same, but of the request and its reply there is no trace
    cancelled: list[str]
    unfiled: list[Entry]
    taken: list[Taken]
    waiting: int
    call_again: float | None  # in this many seconds, a waiting request needs an answer


class Peer(NamedTuple):
    """A worker whose lease is live."""

    name: bytes
    lease: bytes
    description: bytes
    is_taking: int | None
    is_subscribed: int | None


class NotAdmittedError(Exception):
    """The call has done nothing: there are workers to vet, or entries that another model left."""

    def __init__(self, peers: Sequence[Peer] = (), backlog_of: str | None = None) -> None:
        self.peers = peers
        self.backlog_of = backlog_of


_RECORD = msgspec.json.Decoder(EntryRecord)


class Exchange:
    def __init__(self, redis: Any, keys: Keys) -> None:
        self._redis = redis
        self._keys = keys
        self._key_names = json.dumps(keys.for_script())
        self._source = (resources.files(__package__) / "exchange.lua").read_bytes()
        self._digest = hashlib.sha1(self._source, usedforsecurity=False).hexdigest()

    async def __call__(self, call: ExchangeCall, parts: Sequence[bytes]) -> Answer:
        """`parts` are those of the writes, and then the requests to add."""
        arguments = (1, self._keys.requests, msgspec.json.encode(call), self._key_names, *parts)
        try:
            reply = await self._redis.evalsha(self._digest, *arguments)
        except NoScriptError:  # SCRIPT LOAD would need every node of a Cluster to be up
            reply = await self._redis.eval(self._source, *arguments)
        match reply[0]:
            case b"format":
                problem = f"queue {self._keys.queue} serves data of format {reply[1].decode()}"
                raise StartupError(f"{problem}; upgrade llmbus here, or choose another --queue")
            case b"peers":
                raise NotAdmittedError(peers=[Peer(*peer) for peer in reply[1]])
            case b"backlog":
                raise NotAdmittedError(backlog_of=reply[1].decode())
        forgot, standing_by, rivalled, waiting, again = reply[1]
        refused, lost, missing, cancelled, unfiled, taken = reply[2:]
        return Answer(
            forgot=bool(forgot),
            standing_by=bool(standing_by),
            rivalled=bool(rivalled),
            refused={holder.decode(): why.decode(errors="replace") for holder, why in refused},
            lost=[holder.decode() for holder in lost],
            missing=[holder.decode() for holder in missing],
            cancelled=[holder.decode() for holder in cancelled],
            unfiled=[Entry(*entry) for entry in unfiled],
            taken=[
                Taken(_RECORD.decode(record), Entry(*entry), journal, chunks)
                for record, entry, journal, chunks in taken
            ],
            waiting=waiting,
            call_again=None if again < 0 else again / 1000,
        )
