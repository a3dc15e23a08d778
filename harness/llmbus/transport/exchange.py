"""The Python side of exchange.lua: what a worker sends in one call, and what it gets back.

The structs are sent as JSON, and the script reads their fields by name. The comment at the top of
the script explains the states of a request.
"""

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

# One call carries at most this much of each kind of item, so that it neither holds Redis up nor
# outlasts the socket timeout.
BATCH = 256
BATCH_BYTES = 8 << 20
# A request waits this long for the worker that has its prefix cached, while another has room.
AFFINITY_MS = 100

# How a worker lets go of a request: it has answered it, it hands it back unharmed, or it hands it
# back because the worker is failing, which counts as a strike against the request.
Outcome = Literal["finished", "returned", "crashed"]


class QueueLimits(Struct):
    """The worker's settings that the script enforces."""

    lease: int  # milliseconds
    reply_ttl: int  # seconds
    deliveries: int  # --max-deliveries
    waiting: int  # --max-waiting
    waiting_bytes: int  # --max-waiting-bytes
    message_bytes: int = MAX_MESSAGE_BYTES
    batch: int = BATCH
    batch_bytes: int = BATCH_BYTES
    affinity: int = AFFINITY_MS


class AdmissionReport(Struct):
    """What a worker has found out about the queue that it asks to join (admission.py)."""

    compatible: dict[str, bool] = {}  # the names of the live workers that it may serve beside
    dead: dict[str, str] = {}  # the workers that seem dead, with the lease that each did not renew
    spent_until: str = "0-0"  # no entry up to this one wants an answer


class Heartbeat(Struct):
    """Joins the queue or renews the worker's lease, and takes part in the channel's election."""

    model: str  # the model's identity, which all workers of a queue share
    description: str  # JSON, which other workers and `llmbus status` read
    channel: str  # the pattern of --redis_in
    candidate: bool  # the worker is able to serve that channel
    serving: bool  # it serves the channel now
    reclaim: bool  # the script is to take back the requests whose leases have lapsed
    leaving: bool  # the worker is to be removed from the queue
    report: AdmissionReport


class Write(Struct, omit_defaults=True):
    """One request's new events and journal bytes. Even an empty write renews the request's lease.

    It says how much was stored before it, which makes it safe to repeat.
    """

    entry: str
    holder: str  # the token that the worker got when it took the request
    reply: str  # the key of the reply stream
    events_before: int
    events: int  # how many events follow the call, each as an argument of its own
    journal_before: int  # bytes
    journal: bool = False  # one more argument follows the events, with the new journal bytes
    outcome: Outcome | None = None
    force: bool = False  # if Redis refuses an event, the script deletes the reply key and retries
    # If this is set, the worker has the request's prefixes cached, and also this one (prefixes.py).
    next_turn: str | None = None


class Addition(Struct, omit_defaults=True):
    """A request that the worker itself adds: it came by pub/sub, or Redis has lost it."""

    number: int  # rises with each addition, so that the script can skip a repeat
    channel: str | None = None  # where the request is answered, if it came by pub/sub
    origin: str | None = None  # the entry that the request had before Redis lost it
    published: int | None = None  # how many chunks had been sent by then
    fingerprint: str | None = None  # identifies the model that wrote those chunks


class Registration(Struct, omit_defaults=True):
    """What a worker has learnt by parsing a new entry, and the script needs to queue it."""

    entry: str
    priority: int
    bytes: int
    id: str | None = None
    timeout: int | None = None  # milliseconds
    quick: bool = False  # the request is answered so fast that it needs no slot
    cancels: bool = False  # the entry is a cancel of `id`
    digest: str | None = None  # tells a repeat of the request from another use of its id
    prefixes: str = ""  # the hashes of its beginnings between spaces, with the longest first


class Purge(Struct):
    """Makes a call take all that was submitted before a moment, in order to cancel it."""

    before: int  # the server's milliseconds
    running: bool  # running requests are taken from their workers too


class ExchangeCall(Struct, kw_only=True):
    """The first argument of the script: all that a worker has to say in one round trip."""

    worker: str
    number: int  # rises with each call of this worker
    last_answered: int  # the number of the last call whose result the worker got
    limits: QueueLimits
    heartbeat: Heartbeat | Literal[False] = False  # not None, since Lua takes JSON's null for true
    purge: Purge | Literal[False] = False
    fingerprint: str | Literal[False] = False
    writes: list[Write]
    additions: list[Addition] = []
    registrations: list[Registration]
    taking: bool  # the worker still takes requests
    free_slots: int = 0
    running: int = 0
    priorities_to_beat: list[int] = []  # see `RequestSlots.priorities_to_beat`
    idle: bool = False  # the worker runs nothing, and so may take a request that must run alone
    group: str = GROUP
    format: int = FORMAT


class Entry(NamedTuple):
    """An entry of the requests stream, not yet parsed."""

    id: bytes
    size: int  # -1 if someone has deleted it
    format: bytes
    json: bytes | None  # only its two ends, if it is too large


class EntryRecord(Struct):
    """What the queue knows about a request that it hands out: its `job` in exchange.lua."""

    holder: str
    id: str
    origin: str
    reply: str
    age: float  # milliseconds
    alone: bool  # workers have died on it, so this worker must take nothing else meanwhile
    channel: str | None = None
    fingerprint: str | None = None  # identifies the model that wrote its first chunks
    published: str | None = None  # how many chunks were sent that Redis no longer has
    cancelled: str | None = None
    refusal: Literal["overloaded", "dead"] | None = None


class TakenRequest(NamedTuple):
    """A request that the worker now holds, with what any earlier holder stored of it."""

    record: EntryRecord
    entry: Entry
    journal: bytes
    chunks: list[bytes]


class ExchangeResult(NamedTuple):
    """What one call returns. A request that the worker holds is named by its holder token."""

    data_lost: bool  # Redis has lost something that it had confirmed
    standing_by: bool  # another worker is elected to serve the channel
    has_rival: bool  # a worker with another fingerprint takes requests from this queue
    has_peers: bool  # other workers are live, so it matters which has a prefix cached
    refused: dict[str, str]  # the writes that Redis did not take, each with its error
    lost: list[str]  # the requests that belong to another worker now, or have ended
    missing: list[str]  # the requests that are gone from Redis, and their replies too
    cancelled: list[str]  # the requests that the worker is to end as cancelled
    unregistered: list[Entry]  # new entries, to parse and to register in the next call
    taken: list[TakenRequest]
    waiting: int  # how many requests wait in the whole queue
    call_again: float | None  # in this many seconds, a timeout or a reservation ends


class Peer(NamedTuple):
    """Another worker of the queue, whose lease is live."""

    name: bytes
    lease: bytes
    description: bytes
    is_taking: int | None
    is_subscribed: int | None


class NotAdmittedError(Exception):
    """The script has not let this worker join yet, and has carried out nothing of the call.

    Either there are `peers` to check, or the stream holds entries that were sent for the model
    `backlog_of`. `Admission.consider` deals with both.
    """

    def __init__(self, peers: Sequence[Peer] = (), backlog_of: str | None = None) -> None:
        self.peers = peers
        self.backlog_of = backlog_of


_RECORD = msgspec.json.Decoder(EntryRecord)


class Exchange:
    """Calls exchange.lua on one queue."""

    def __init__(self, redis: Any, keys: Keys) -> None:
        self._redis = redis
        self._keys = keys
        self._key_names = json.dumps(keys.for_script())
        self._source = (resources.files(__package__) / "exchange.lua").read_bytes()
        self._digest = hashlib.sha1(self._source, usedforsecurity=False).hexdigest()

    async def __call__(self, call: ExchangeCall, parts: Sequence[bytes]) -> ExchangeResult:
        """Makes one call. `parts` has the writes' events and journals, then the added bodies."""
        arguments = (1, self._keys.requests, msgspec.json.encode(call), self._key_names, *parts)
        try:
            reply = await self._redis.evalsha(self._digest, *arguments)
        except NoScriptError:  # SCRIPT LOAD would need every node of a Cluster to be up
            reply = await self._redis.eval(self._source, *arguments)
        match reply[0]:
            case b"format":
                problem = f"queue {self._keys.queue} serves data of format {reply[1].decode()}"
                raise StartupError(f"{problem}; upgrade llmbus here, or choose another --queue")
            case b"on_demand":
                problem = f"`llmbus up` keeps the queue {self._keys.queue} for {reply[1].decode()}"
                raise StartupError(f"{problem}; choose another --queue")
            case b"peers":
                raise NotAdmittedError(peers=[Peer(*peer) for peer in reply[1]])
            case b"backlog":
                raise NotAdmittedError(backlog_of=reply[1].decode())
        data_lost, standing_by, has_rival, has_peers, waiting, again = reply[1]
        refused, lost, missing, cancelled, unregistered, taken = reply[2:]
        return ExchangeResult(
            data_lost=bool(data_lost),
            standing_by=bool(standing_by),
            has_rival=bool(has_rival),
            has_peers=bool(has_peers),
            refused={holder.decode(): why.decode(errors="replace") for holder, why in refused},
            lost=[holder.decode() for holder in lost],
            missing=[holder.decode() for holder in missing],
            cancelled=[holder.decode() for holder in cancelled],
            unregistered=[Entry(*entry) for entry in unregistered],
            taken=[
                TakenRequest(_RECORD.decode(record), Entry(*entry), journal, chunks)
                for record, entry, journal, chunks in taken
            ],
            waiting=waiting,
            call_again=None if again < 0 else again / 1000,
        )
