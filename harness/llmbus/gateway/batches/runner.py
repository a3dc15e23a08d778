"""Runs one batch on one gateway, from its last commit to its end. `service.py` starts it."""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any, BinaryIO, Literal

from llmbus.client import BusError, LlmbusError
from llmbus.client.batch.encodings import find_encoding, is_unicode
from llmbus.client.batch.rows import TextRows
from llmbus.concurrency import cancel_all, in_order
from llmbus.gateway.attachments import Attachments
from llmbus.gateway.batches.files import PIECE_BYTES, FileRecord, FileStore
from llmbus.gateway.batches.line_callers import LineRequests
from llmbus.gateway.batches.lines import (
    InputLine,
    LineResult,
    answer_line,
    existing_result,
    failed_line,
    lines_from,
)
from llmbus.gateway.batches.memory_limit import OUT_OF_MEMORY_ADVICE
from llmbus.gateway.batches.queues import MissingQueueError, model_names, needed_queues
from llmbus.gateway.batches.store import LEASE_SECONDS, TOKEN_KINDS, BatchRecord, BatchStore, Ending
from llmbus.gateway.bodies import CHAT_PATHS, MAX_CHAT_BYTES
from llmbus.gateway.models import ModelRegistry
from llmbus.protocol.requests import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

MAX_LINES = 200_000
MAX_OUTPUT_BYTES = 1 << 30
_LINES_AT_ONCE = 64  # One batch has this many lines in the queue.
_REACH_STEP = 256  # A batch's `reach` advances by this many lines at a time.
_HEARTBEAT_SECONDS = 0.5


class TakenOverError(Exception):
    """Another gateway has committed since this one read the batch, or a commit is in doubt."""


class BatchRunner:
    """Answers a batch's lines concurrently, and commits their results in the input's order.

    A commit stores the record and the new results in one step, and renews the lease. Replies are
    deleted only after that, so a gateway that takes over loses no line and computes none twice.
    """

    def __init__(
        self,
        batch: BatchRecord,
        models: ModelRegistry,
        attachments: Attachments,
        batches: BatchStore,
        files: FileStore,
    ) -> None:
        self._batch = batch
        self._models = models
        self._attachments = attachments
        self._batches = batches
        self._files = files
        self._output = bytearray()  # These two hold the results since the last commit.
        self._errors = bytearray()
        self._free_bytes = 0.0  # Redis has room for this many more bytes of results.
        self._inherited_reach = batch.reach
        # These two are keyed by position, and hold lines that were begun but are not committed.
        self._requests_by_line: dict[int, LineRequests] = {}
        self._waiting_results: dict[int, LineResult] = {}  # These results wait for an earlier line.
        self._commit_lock, self._reach_lock = asyncio.Lock(), asyncio.Lock()
        self._is_in_doubt = False
        self._leased_until = 0.0

    async def run_to_end(self) -> None:
        """Works until the batch has ended, and commits at every heartbeat."""
        try:
            with tempfile.TemporaryFile() as copy:
                working = asyncio.create_task(self._work(copy))
                try:
                    while not (await asyncio.wait([working], timeout=_HEARTBEAT_SECONDS))[0]:
                        await self._commit()  # This also renews the lease.
                finally:
                    await cancel_all([working])
            await self._end(working.result())
        except TakenOverError:
            await self._forget_what_others_settled()
            raise

    async def _work(self, copy: BinaryIO) -> Ending:
        """Gives every remaining line a result, and returns how the batch ends.

        `copy` is an empty temporary file for the input.
        """
        batch = self._batch
        try:
            rows = await self._read_input(copy)
        except (BusError, OSError, MissingQueueError):  # None of these is the batch's fault.
            raise
        except Exception as error:  # Fail the batch, or every gateway would try it again for ever.
            batch.problem = (
                str(error) if isinstance(error, LlmbusError) else "the input is unreadable"
            )
            log.info("%s failed: %r", batch.id, error)
            return "failed"
        self._set_status("in_progress")
        # From here on, an earlier gateway can neither store nor delete anything.
        await self._commit_shielded()
        if not (batch.ending or reason_to_stop(batch)):
            await self._answer_until_stopped(lines_from(rows, batch.endpoint, batch.settled))
        if not batch.ending:
            is_whole = batch.settled == batch.total
            batch.ending = "completed" if is_whole else reason_to_stop(batch) or "failed"
        if batch.ending != "completed":
            await self._end_remaining_lines(lines_from(rows, batch.endpoint, batch.settled))
        return batch.ending

    async def _answer_until_stopped(self, lines: AsyncIterator[InputLine]) -> None:
        answering = asyncio.create_task(self._answer(lines))
        try:
            while not (answering.done() or reason_to_stop(self._batch)):
                await asyncio.wait([answering], timeout=_HEARTBEAT_SECONDS / 5)
        finally:
            await cancel_all([answering])
        if not answering.cancelled():
            answering.result()

    async def _end_remaining_lines(self, lines: AsyncIterator[InputLine]) -> None:
        """Gives each remaining line of a stopped batch its existing result, or else an error.

        Requests that an earlier gateway sent are found by their ids, and ended like this one's own.
        """
        batch, has_room = self._batch, True
        # A line may wait in a queue that has lost its workers.
        models = self._models.only(self._models.clients, wait_for_worker=True)
        async for line in lines:
            result = self._waiting_results.pop(line.position, None)
            if not result and line.position < self._inherited_reach and models.clients:
                requests = self._requests_by_line.setdefault(line.position, LineRequests())
                result = await existing_result(batch, line, models, self._attachments, requests)
            if not result or self._has_other_vector_space(line):
                result = failed_line(batch, line, f"batch_{batch.ending}", "the batch ended first")
            has_room = has_room and await self._append_result(line, result)
            if not has_room:
                self._mark_for_deletion(line)
                if line.position >= batch.reach:
                    return

    async def _read_input(self, copy: BinaryIO) -> TextRows:
        """Copies the input out of Redis. For a new batch, counts its lines and finds its queues."""
        batch = self._batch
        async for piece in self._files.content(await self._files.get(batch.input_file_id)):
            copy.write(piece)
        copy.seek(0)
        found = await asyncio.to_thread(find_encoding, copy, "the input")
        # A code page is never guessed, since nobody would see a notice of that. Bytes that are not
        # UTF-8 fail their own lines.
        encoding = found if is_unicode(found) else "utf-8"
        longest = MAX_CHAT_BYTES if batch.endpoint.startswith(CHAT_PATHS) else MAX_MESSAGE_BYTES
        # A request's id derives from its line's number, so no two requests may share a line.
        rows = TextRows(copy, "the input", (), "jsonl", encoding, one_a_line=True, longest=longest)
        is_new = not batch.total
        if is_new:
            total = await asyncio.to_thread(_count, islice(rows, MAX_LINES + 1))
            if not 0 < total <= MAX_LINES:
                raise LlmbusError(f"the input must have 1 to {MAX_LINES:,} lines")
            batch.total = total
        if (is_new or batch.queues is None) and time.time() <= batch.expires_at:
            names = await asyncio.to_thread(model_names, rows)
            batch.queues = await needed_queues(batch, self._batch_models(), names)
        self._models = self._batch_models()
        return rows

    def _batch_models(self) -> ModelRegistry:
        """Returns the models of the batch's queues, so that every gateway resolves names alike."""
        return self._models.only(self._batch.queues or self._models.clients)

    async def _answer(self, lines: AsyncIterator[InputLine]) -> None:
        batch = self._batch

        async def answer(line: InputLine) -> InputLine:
            await self._commit_reach(line)
            requests = self._requests_by_line[line.position] = LineRequests()
            self._waiting_results[line.position] = await answer_line(
                batch, line, self._models, self._attachments, requests
            )
            return line

        async with contextlib.aclosing(in_order(lines, answer, _LINES_AT_ONCE)) as results:
            async for line in results:
                if self._has_other_vector_space(line):
                    batch.problem = (
                        f"the model was replaced at line {line.number}, and the embeddings of two "
                        "models cannot be compared; send the whole input again"
                    )
                elif await self._append_result(line, self._waiting_results[line.position]):
                    del self._waiting_results[line.position]
                    size = batch.output.bytes + batch.errors.bytes
                    if size > MAX_OUTPUT_BYTES and batch.settled < batch.total:
                        limit = f"{MAX_OUTPUT_BYTES:,} bytes"
                        batch.problem = f"its output has passed {limit}; send the rest again"
                if batch.problem:
                    return

    async def _commit_reach(self, line: InputLine) -> None:
        """Commits before a line is sent, if it lies beyond `reach` or the lease has lapsed.

        A successor must know that the line may have been sent. And if there is a successor already,
        the commit fails and the line is not sent.
        """
        async with self._reach_lock:
            if line.position >= self._batch.reach or time.monotonic() > self._leased_until:
                self._batch.reach = max(self._batch.reach, line.position + _REACH_STEP)
                self._leased_until = 0.0  # If the commit fails, the next line stops here too.
                await self._commit_shielded()

    def _has_other_vector_space(self, line: InputLine) -> bool:
        """Returns whether another model embedded this line than the lines before it."""
        ours, found = (
            self._batch.vector_spaces,
            self._requests_by_line.get(line.position, LineRequests()),
        )
        return any(ours.get(queue, its) != its for queue, its in found.vector_spaces.items())

    async def _append_result(self, line: InputLine, result: LineResult) -> bool:
        """Buffers a result for the next commit. Returns False if Redis has no room for it."""
        batch = self._batch
        if len(result.data) > self._free_bytes:
            await self._commit_shielded()  # This deletes replies, and measures the room again.
        if len(result.data) > self._free_bytes:
            batch.problem = (
                f"Redis has no room for results from line {line.number} on; "
                f"{OUT_OF_MEMORY_ADVICE}, and send those lines again"
            )
            return False
        self._free_bytes -= len(result.data)
        totals = batch.errors if result.failed else batch.output
        totals.lines += 1
        totals.bytes += len(result.data)
        unsaved = self._errors if result.failed else self._output
        unsaved += result.data
        requests = self._mark_for_deletion(line)
        batch.vector_spaces = requests.vector_spaces | batch.vector_spaces
        for kind in TOKEN_KINDS:
            used = sum(getattr(usage, kind) for usage in requests.usages.values())
            batch.tokens[kind] = batch.tokens.get(kind, 0) + used
        if len(unsaved) >= PIECE_BYTES:
            await self._commit_shielded()
        return True

    def _mark_for_deletion(self, line: InputLine) -> LineRequests:
        """Lists the line's requests in the record, so that a successor would delete them too."""
        requests = self._requests_by_line.get(line.position, LineRequests())
        for name, queue in requests.queues.items():
            self._batch.spent.setdefault(queue, []).append(name)
        return requests

    async def _commit_shielded(self) -> None:
        """Commits even if cancelled, since a commit that was cut short would be left in doubt."""
        await asyncio.shield(self._commit())  # one that was cut short would leave it in doubt

    async def _commit(self) -> None:
        """Stores the record and the buffered results, and then deletes those lines' replies."""
        batch = self._batch
        async with self._commit_lock:
            if self._is_in_doubt:  # The totals would include lines that were never stored.
                raise TakenOverError
            output, errors = bytes(self._output), bytes(self._errors)
            self._output.clear()
            self._errors.clear()
            spent = {queue: names.copy() for queue, names in batch.spent.items()}
            settled, began = batch.settled, time.monotonic()
            self._is_in_doubt = True
            if not await self._batches.commit(batch, output, errors):
                raise TakenOverError
            self._is_in_doubt, self._leased_until = False, began + LEASE_SECONDS
            self._requests_by_line = {
                at: requests for at, requests in self._requests_by_line.items() if at >= settled
            }
            for queue, names in spent.items():
                await self._forget(queue, names)
                del batch.spent[queue][: len(names)]
            free = await self._batches.free_bytes_for_output()
            self._free_bytes = free - len(self._output) - len(self._errors)

    async def _forget_what_others_settled(self) -> None:
        """Deletes this gateway's requests for the lines that a successor has finished.

        A gateway that was frozen may have sent lines again whose replies had been deleted.
        """
        stored = await self._batches.get(self._batch.id)
        for position, requests in self._requests_by_line.items():
            for name, queue in requests.queues.items():
                if stored.has_ended or position < stored.settled:
                    await self._forget(queue, [name])

    async def _forget(self, queue: str, names: list[str]) -> None:
        if names and queue in self._models.clients:
            await self._models.clients[queue].forget(*names)

    def _set_status(self, status: Ending | Literal["in_progress"]) -> None:
        self._batch.status = status
        self._batch.times.setdefault(status, int(time.time()))

    async def _end(self, ending: Ending) -> None:
        """Publishes the output and error files, and commits the final status."""
        batch, now = self._batch, int(time.time())
        await self._commit()
        for name, totals in batch.files.items():
            if totals.lines:
                about = {"id": name, "filename": f"{name}.jsonl", "purpose": "batch_output"}
                fields: dict[str, Any] = about | {"created_at": now, "bytes": totals.bytes}
                await self._files.publish(FileRecord(expires_at=now + batch.kept_seconds, **fields))
        self._set_status(ending)
        await self._commit()


def reason_to_stop(batch: BatchRecord) -> Ending | None:
    """Returns how the batch must end early, or None if it may go on."""
    if batch.problem:
        return "failed"
    if batch.cancelling_at:
        return "cancelled"
    return "expired" if time.time() > batch.expires_at else None


def _count(items: Iterator[object]) -> int:
    return sum(1 for _ in items)
