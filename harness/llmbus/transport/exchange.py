"""The typed side of `exchange.lua`: what a worker sends in one call, and what it gets back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llmbus.keys import FORMAT, GROUP, Keys

Fields = dict[bytes, bytes]


class Limits(Struct):
    lease: int  # milliseconds
    reply_ttl: int  # seconds
    memory: int  # seconds for which the queue remembers what it has only passed on
    deliveries: int
    waiting: int
    waiting_bytes: int
    batch_bytes: int


class Beat(Struct):
    """Joins the queue or stays in it, and holds or lets go of the channel."""

    model: str
    description: str
    channel: str
    reclaim: bool
    leaving: bool


class Write(Struct, omit_defaults=True):
    """A request's progress. The counts of what came before make it safe to repeat."""

    entry: str
    holder: str
    reply: str
    events_before: int
    events: list[str]
    journal_before: int
    journal: str
    outcome: Literal["finished", "returned"] | None = None


class Addition(Struct, omit_defaults=True):
    token: str
    channel: str | None = None  # it came by pub/sub, and is answered there
    origin: str | None = None  # the entry that it was before the server lost its data


class Arrival(Struct, omit_defaults=True):
    entry: str
    priority: int
    bytes: int
    id: str | None = None
    timeout: int | None = None  # milliseconds
    quick: bool = False  # it needs no room
    cancels: bool = False


class Call(Struct, kw_only=True):
    worker: str
    token: str  # new for every call; a holder's name is made of it
    limits: Limits
    beat: Beat | bool  # False for none, since JSON null is true in Lua
    writes: list[Write]
    additions: list[Addition]
    arrivals: list[Arrival]
    taking: bool
    room: int
    bars: list[int]
    idle: bool
    group: str = GROUP
    format: int = FORMAT


class Record(Struct):
    """What the queue knows about a request that it hands out."""

    entry: str
    holder: str
    origin: str
    reply: str
    age: float  # milliseconds
    alone: bool
    channel: str | None = None
    cancelled: str | None = None
    refusal: Literal["overloaded", "dead"] | None = None


@dataclass(frozen=True)
class Taken:
    record: Record
    fields: Fields
    journal: bytes
    chunks: list[bytes]


@dataclass(frozen=True)
class Answer:
    other_model: str | None = None  # the queue's, when it refuses this worker
    term: str | None = None
    lost: Sequence[str] = ()  # holders, as the next two are
    gone: Sequence[str] = ()
    cancelled: Sequence[str] = ()
    orphans: Sequence[tuple[bytes, Fields]] = ()
    taken: Sequence[Taken] = ()
    waiting: int = 0
    call_again: float | None = None  # in this many seconds, a waiting request needs an answer


class Exchange:
    def __init__(self, redis: Any, keys: Keys) -> None:
        source = (resources.files(__package__) / "exchange.lua").read_text("utf-8")
        self._script = redis.register_script(source)
        self._slot = [keys.requests]
        self._keys = json.dumps(keys.for_script())

    async def __call__(self, call: Call, added: Sequence[bytes]) -> Answer:
        reply = await self._script(self._slot, [msgspec.json.encode(call), self._keys, *added])
        if reply[0]:
            return Answer(other_model=reply[0].decode())
        _, term, lost, gone, cancelled, orphans, taken, waiting, again = reply
        return Answer(
            term=term.decode() if term else None,
            lost=[holder.decode() for holder in lost],
            gone=[holder.decode() for holder in gone],
            cancelled=[holder.decode() for holder in cancelled],
            orphans=[(entry, _fields(flat)) for entry, flat in orphans],
            taken=[
                Taken(msgspec.json.decode(record, type=Record), _fields(flat), journal, chunks)
                for record, flat, journal, chunks in taken
            ],
            waiting=waiting,
            call_again=None if again < 0 else again / 1000,
        )


def _fields(flat: list[bytes]) -> Fields:
    return dict(zip(flat[::2], flat[1::2], strict=True))
