"""Stores batches in Redis. A gateway works on one under a lease, and commits results in order."""

import time
from importlib import resources
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from llmbus.client.records import GatewayRedis
from llmbus.gateway.batches.memory_limit import OUTPUT_RESERVES, free_bytes
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError, encode
from llmbus.gateway.record_formats import check_format, is_newer
from llmbus.gateway.record_index import RecordIndex
from llmbus.protocol.values import shorten

FORMAT = 2  # Format 1 lacks the last four fields of `BatchRecord`.
LEASE_SECONDS = 5
# A gateway of format 1 may have sent this many lines beyond its last result.
_REACH_IN_FORMAT_1 = 1024
_COMMIT = (resources.files(__package__) / "commit.lua").read_text("utf-8")

Ending = Literal["completed", "failed", "expired", "cancelled"]


class FileTotals(Struct):
    lines: int = 0
    bytes: int = 0


class BatchRecord(Struct, kw_only=True):
    """A batch's stored state. Earlier releases wrote it too, so its fields keep their names."""

    format: int = FORMAT
    id: str
    endpoint: str
    input_file_id: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    kept_seconds: int  # The batch and its output last this long after it has ended.

    commits: int = 0
    total: int = 0
    output: FileTotals = field(default_factory=FileTotals)
    errors: FileTotals = field(default_factory=FileTotals)
    tokens: dict[str, int] = {}
    status: Literal["validating", "in_progress"] | Ending = "validating"
    times: dict[str, int] = {}  # This says when each status was reached.
    # This is decided first, and becomes the status once the files are published.
    ending: Ending | None = None
    problem: str | None = None
    cancelling_at: int | None = None  # This is stored apart, since any gateway may set it.

    # Its lines go to these queues, whose order decides what a model's name means.
    queues: list[str] | None = None
    reach: int = 0  # No line beyond this count has been sent.
    # By queue, these are the requests of finished lines that Redis may still hold.
    spent: dict[str, list[str]] = {}
    # By queue, this is the vector space of the embeddings in the output.
    vector_spaces: dict[str, str] = {}

    @property
    def has_ended(self) -> bool:
        return self.status not in ("validating", "in_progress")

    @property
    def settled(self) -> int:
        """The number of lines that have a result in either file. They are the input's first."""
        return self.output.lines + self.errors.lines

    @property
    def files(self) -> dict[str, FileTotals]:
        """The totals of the output file and of the error file, by each file's id."""
        stem = f"file-{self.id.removeprefix('batch_')}"
        return {f"{stem}-output": self.output, f"{stem}-errors": self.errors}

    def public(self) -> Json:
        """Returns OpenAI's batch object."""
        output, errors = (
            name if totals.lines and self.has_ended else None for name, totals in self.files.items()
        )
        prompt, completion, cached, reasoning = (self.tokens.get(kind, 0) for kind in TOKEN_KINDS)
        same = "id", "endpoint", "input_file_id", "metadata", "created_at", "expires_at"
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in (*same, "cancelling_at")},
            **{f"{status}_at": when for status, when in self.times.items()},
            "completion_window": "24h",
            "status": "cancelling" if self.cancelling_at and not self.has_ended else self.status,
            "output_file_id": output,
            "error_file_id": errors,
            "errors": self.problem
            and {"object": "list", "data": [{"code": "failed", "message": self.problem}]},
            "request_counts": {
                "total": self.total,
                "completed": self.output.lines,
                "failed": self.errors.lines,
            },
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": completion,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + completion,
            },
        }


TOKEN_KINDS = "prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"


class BatchStore:
    """Reads and writes batch records. `open` lists the batches that have not ended."""

    def __init__(self, records: GatewayRedis) -> None:
        self._records = records
        self._keys = records.keys
        self._all = RecordIndex(records, records.keys.batches)
        self.open = RecordIndex(records, records.keys.open_batches)

    async def add(self, batch: BatchRecord) -> None:
        key, until = self._keys.batch(batch.id), batch.expires_at + batch.kept_seconds

        async def write(redis: Any) -> None:
            await redis.hsetnx(key, "batch", encode(batch))
            await redis.expireat(key, until)

        await self._records.run(write)
        await self.open.add(batch.id, until)
        await self._all.add(batch.id, until)

    async def get(self, name: str) -> BatchRecord:
        key = self._keys.batch(name)
        found = name.isascii() and await self._records.run(lambda redis: redis.hgetall(key))
        if not found or b"batch" not in found:
            raise ApiError(
                404, "not_found", f'there is no batch "{shorten(name)}", or it has expired'
            )
        check_format(found[b"batch"], FORMAT, "batch")
        return _decode(found)

    async def all(self, *, only_open: bool = False) -> list[BatchRecord]:
        """Returns every batch that this release can read, the newest first."""
        index = self.open if only_open else self._all
        found = await index.read(lambda pipeline, name: pipeline.hgetall(self._keys.batch(name)))
        whole = (each for each in found if b"batch" in each)
        batches = (_decode(each) for each in whole if not is_newer(each[b"batch"], FORMAT))
        return sorted(batches, key=lambda batch: (batch.created_at, batch.id), reverse=True)

    async def cancel(self, batch: BatchRecord) -> None:
        key, now = self._keys.batch(batch.id), int(time.time())
        await self._records.run(lambda redis: redis.hsetnx(key, "cancelling_at", now))

    async def claim(self, name: str) -> bool:
        """Takes the batch's lease, and returns False if another gateway holds it.

        The lease only saves work: `commit` is what keeps two gateways from both writing.
        """
        key = self._keys.batch_lease(name)
        return bool(await self._records.run(lambda r: r.set(key, 1, nx=True, ex=LEASE_SECONDS)))

    async def commit(self, batch: BatchRecord, outputs: bytes = b"", errors: bytes = b"") -> bool:
        """Stores the record, appends results to its two files, and renews the lease.

        Returns False if another gateway has committed first. It also updates `batch.cancelling_at`.
        """
        keys = [self._keys.batch(batch.id), self._keys.batch_lease(batch.id)]
        keys += map(self._keys.file_content, batch.files)
        until = batch.times.get(batch.status, 0) if batch.has_ended else batch.expires_at
        batch.commits += 1
        values = batch.commits, encode(batch), outputs, errors, until + batch.kept_seconds
        found = await self._records.run(
            lambda redis: redis.eval(_COMMIT, len(keys), *keys, *values, LEASE_SECONDS)
        )
        batch.cancelling_at = found if found and found > 0 else None
        return found is not None

    async def free_bytes_for_output(self) -> float:
        return await free_bytes(self._records, OUTPUT_RESERVES)


def _decode(fields: dict[bytes, bytes]) -> BatchRecord:
    batch = msgspec.json.decode(fields[b"batch"], type=BatchRecord)
    batch.cancelling_at = int(fields.get(b"cancelling_at", 0)) or None
    if batch.format == 1:
        batch.format, batch.reach = FORMAT, batch.settled + _REACH_IN_FORMAT_1 * bool(batch.commits)
    return batch
