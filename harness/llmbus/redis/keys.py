"""The name of every Redis key and internal channel of a queue, and of its gateways.

The braces around the queue's name are a Cluster hash tag, so that all its keys share a slot and one
script can use them together.
"""

import re
from dataclasses import dataclass

from llmbus.protocol import LlmbusError

# This numbers the format of the queue alone: its entries, its replies and its bookkeeping.
# Journals, a gateway's records and a batch's files each have a format number of their own.
FORMAT = 1
GROUP = "workers"  # the consumer group of the requests stream
PREFIX = "llmbus:{"  # begins a queue's keys, and every channel that workers keep to themselves
QUEUES = "llmbus:queues"  # sorted set: all queues, by when each last had a worker
QUEUE_NAME = re.compile(r"[\w.:/-]{1,128}")

# These keys are the workers' own bookkeeping. Each is listed under the name that exchange.lua knows
# it by. A key that ends in a colon is followed by an id or a name.
_INTERNAL = {
    "meta": "meta",  # hash: format, model, bytes waiting, when data was last lost
    "waiting": "waiting",  # sorted set: entries by priority, then age
    "deadlines": "deadlines",  # sorted set: waiting entries by when they time out
    "active": "active",  # hash: reply key -> entry, so that an id runs once
    "job": "job:",  # hash: what is known about an entry, and who holds it
    "journal": "journal:",  # string: a request's tokens and tool results so far
    "named": "id:",  # set: the entries that have this request id, for a cancel to find
    "cancel": "cancel:",  # string: a cancel that may have overtaken its request
    "worker": "worker:",  # hash: a worker's last call, fingerprint, load and election state
    "orphans": "orphans",  # sorted set: held entries that were deleted, by when to look again
    "prefixes": "prefixes:",  # two hashes, newer and older: prefix -> the workers that cache it
    "reserved": "reserved",  # sorted set: entries kept for one worker, by when any may take them
    "signal": "signals:",  # stream: wakes one worker, for a request that is reserved for it
    "draft": "draft",  # stream: scratch space for a short reply, within one call
    "relayed": "channel-reply:",  # stream: events of a request that came by pub/sub
    "channel": "channel:",  # string: the worker elected to serve this channel pattern
}
ANY_MARKER = f"{PREFIX}*}}:{_INTERNAL['channel']}*"  # a pattern for the markers of every queue


def read_marker(channel: str) -> tuple[str, str]:
    """Returns the queue and the pattern that a marker channel names."""
    queue, _, pattern = channel.removeprefix(PREFIX).partition("}:" + _INTERNAL["channel"])
    return queue, pattern


@dataclass(frozen=True)
class Keys:
    """The key names of one queue."""

    queue: str

    def __post_init__(self) -> None:
        if not QUEUE_NAME.fullmatch(self.queue):
            raise LlmbusError("a queue's name is 1 to 128 letters, digits or any of . : / - _")

    @property
    def requests(self) -> str:
        """A stream: every request that has not been answered yet."""
        return self._key("requests")

    @property
    def dead(self) -> str:
        """A stream: the dead letters, which are requests that workers kept dying on."""
        return self._key("dead")

    @property
    def signals(self) -> str:
        """A short stream that wakes workers: there is work, a cancel, or a vacant channel."""
        return self._key("signals")

    def signals_for(self, worker: str) -> str:
        """A short stream like `signals`, which wakes only this worker."""
        return self._key(_INTERNAL["signal"] + worker)

    @property
    def workers(self) -> str:
        """A hash: each worker's description of itself."""
        return self._key("workers")

    @property
    def leases(self) -> str:
        """A sorted set: workers by when they count as dead, in the server's milliseconds."""
        return self._key("leases")

    @property
    def meta(self) -> str:
        """A hash: among other things, the name of the `model` that the queue's requests are for."""
        return self._key(_INTERNAL["meta"])

    @property
    def model(self) -> str:
        """A hash: the latest description of any worker, which outlives them all.

        Its field `on_demand` is there while `llmbus up` starts the queue's worker as needed.
        """
        return self._key("model")

    def reply(self, request_id: str | int) -> str:
        """A stream: a request's chunks, and then its final reply."""
        return self._key(f"reply:{request_id}")

    @property
    def blobs(self) -> str:
        """A sorted set: blobs by how long they are kept, in the server's milliseconds."""
        return self._key("blobs")

    @property
    def history_blobs(self) -> str:
        """A sorted set like `blobs`, of `SHA256:BYTES` for each blob that a `history` names."""
        return self._key("blobs:history")

    def blob(self, sha256: str) -> str:
        """A string: the bytes of an image or a document."""
        return self._key(f"blob:{sha256}")

    def job(self, entry: str) -> str:
        """A hash: what the queue knows about an entry. exchange.lua lists its fields."""
        return self._key(_INTERNAL["job"] + entry)

    def response(self, response_id: str) -> str:
        """A string: the request of a response that a gateway has stored."""
        return self._key(f"gateway:response:{response_id}")

    @property
    def files(self) -> str:
        """A sorted set: the ids of a gateway's files, by when they expire."""
        return self._key("gateway:files")

    @property
    def batches(self) -> str:
        """A sorted set: the ids of a gateway's batches, by when they expire."""
        return self._key("gateway:batches")

    @property
    def open_batches(self) -> str:
        """A sorted set like `batches`, of the batches that have not ended yet."""
        return self._key("gateway:open-batches")

    @property
    def open_responses(self) -> str:
        """A sorted set: the background responses whose results are not in their records yet."""
        return self._key("gateway:open-responses")

    def file(self, file_id: str) -> str:
        return self._key(f"gateway:file:{file_id}")

    def deleted_file(self, file_id: str) -> str:
        """A string: when a file was created, so that a list can go on after it has been deleted."""
        return self._key(f"gateway:deleted:{file_id}")

    def file_content(self, file_id: str) -> str:
        return self._key(f"gateway:content:{file_id}")

    def batch(self, batch_id: str) -> str:
        return self._key(f"gateway:batch:{batch_id}")

    def batch_lease(self, batch_id: str) -> str:
        return self._key(f"gateway:lease:{batch_id}")

    def channels(self, worker: str, pattern: str) -> tuple[str, str]:
        """Returns a worker's own channel, and the marker channel where `pattern` changes hands."""
        return self._key(_INTERNAL["worker"] + worker), self._key(_INTERNAL["channel"] + pattern)

    def for_script(self) -> dict[str, str]:
        """Returns the table `K` of exchange.lua: each key or key prefix, by its role."""
        public = ("requests", "dead", "signals", "workers", "leases", "model")
        names = _INTERNAL | {name: name for name in public} | {"reply": "reply:"}
        return {role: self._key(name) for role, name in names.items()}

    def _key(self, name: str) -> str:
        return f"{PREFIX}{self.queue}}}:{name}"
