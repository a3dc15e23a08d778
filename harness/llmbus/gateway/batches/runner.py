"""One gateway's work on one batch, from its last commit to its end."""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO, Literal

from llmbus.client import BusError, LlmbusError
from llmbus.client.batch.encodings import find_encoding, is_unicode
from llmbus.client.batch.rows import TextRows
from llmbus.concurrency import cancel_all, in_order
from llmbus.gateway.batches.files import PIECE_BYTES, File, Files
from llmbus.gateway.batches.line_callers import LineRequests
from llmbus.gateway.batches.lines import Line, Settled, collect, read_lines, refused, settle
from llmbus.gateway.batches.memory_limit import CURE
from llmbus.gateway.batches.queues import LacksQueue, model_names, needed_queues
from llmbus.gateway.batches.store import LEASE_SECONDS, TOKEN_KINDS, Batches, BatchRecord, Ending
from llmbus.gateway.models import Models

log = logging.getLogger(__name__)

MAX_LINES = 200_000
MAX_OUTPUT_BYTES = 1 << 30
_LINES_AT_ONCE = 64  # of one batch
_REACH_STEP = 256  # lines
_BEAT_SECONDS = 0.5


class Overtaken(Exception):
    """Another gateway has committed since this one read the batch."""


class Run:
    def __init__(self, batch: BatchRecord, models: Models, batches: Batches, files: Files) -> None:
        self._batch = batch
        self._models = models
        self._batches = batches
        self._files = files
        self._output = bytearray()  # since the last commit
        self._errors = bytearray()  # likewise
        self._room = 0.0  # for further bytes of either
        self._inherited_reach = batch.reach
        self._tallies: dict[
            int, LineRequests
        ] = {}  # by place: lines that were begun, and not committed
        self._early: dict[int, Settled] = {}  # likewise: those that wait for an earlier line
        self._committing, self._beginning = asyncio.Lock(), asyncio.Lock()
        self._is_in_doubt = False
        self._leased_until = 0.0

    async def to_the_end(self) -> None:
        try:
            with tempfile.TemporaryFile() as copy:
                working = asyncio.create_task(self._work(copy))
                try:
                    while not (await asyncio.wait([working], timeout=_BEAT_SECONDS))[0]:
                        await self._commit()  # which renews the lease
                finally:
                    await cancel_all([working])
            await self._end(working.result())
        except Overtaken:
            await self._forget_what_others_settled()
            raise

    async def _work(self, copy: BinaryIO) -> Ending:
        batch = self._batch
        try:
            rows = await self._read_input(copy)
        except (BusError, OSError, LacksQueue):  # none of these is the batch's fault
            raise
        except Exception as error:  # or every gateway would try it again, for ever
            batch.problem = (
                str(error) if isinstance(error, LlmbusError) else "the input is unreadable"
            )
            log.info("%s failed: %r", batch.id, error)
            return "failed"
        self._enter("in_progress")
        await self._commit_surely()  # from here on, an earlier gateway can store and delete nothing
        if not (batch.ending or reason_to_stop(batch)):
            await self._answer_until_stopped(await self._unsettled(rows))
        if not batch.ending:
            is_whole = batch.settled == batch.total
            batch.ending = "completed" if is_whole else reason_to_stop(batch) or "failed"
        if batch.ending != "completed":
            await self._close_the_rest(await self._unsettled(rows))
        return batch.ending

    async def _unsettled(self, rows: TextRows) -> Iterator[Line]:
        """The others are read too, for their ids, and that takes long."""
        lines = read_lines(rows, self._batch.endpoint)
        await asyncio.to_thread(_count, islice(lines, self._batch.settled))
        return lines

    async def _answer_until_stopped(self, lines: Iterator[Line]) -> None:
        answering = asyncio.create_task(self._answer(lines))
        try:
            while not (answering.done() or reason_to_stop(self._batch)):
                await asyncio.wait([answering], timeout=_BEAT_SECONDS / 5)
        finally:
            await cancel_all([answering])
        if not answering.cancelled():
            answering.result()

    async def _close_the_rest(self, lines: Iterator[Line]) -> None:
        """Lines that an earlier gateway sent are found by their ids, and ended like its own."""
        batch, is_listing = self._batch, True
        # A line may wait in a queue that has lost its workers.
        models = self._models.only(self._models.clients, wait_for_worker=True)
        for line in lines:
            settled = self._early.pop(line.place, None)
            if not settled and line.place < self._inherited_reach and models.clients:
                tally = self._tallies.setdefault(line.place, LineRequests())
                settled = await collect(batch, line, models, tally)
            if not settled or self._is_of_another_space(line):
                settled = refused(batch, line, f"batch_{batch.ending}", "the batch ended first")
            is_listing = is_listing and await self._record(line, settled)
            if not is_listing:
                self._spend(line)
                if line.place >= batch.reach:
                    return

    async def _read_input(self, copy: BinaryIO) -> TextRows:
        batch = self._batch
        async for piece in self._files.content(await self._files.get(batch.input_file_id)):
            copy.write(piece)
        copy.seek(0)
        found = await asyncio.to_thread(find_encoding, copy, "the input")
        # Nobody would see a notice of a guess, so other bytes fail their own lines.
        encoding = found if is_unicode(found) else "utf-8"
        # A line's number names its request, so two cannot share one.
        rows = TextRows(copy, "the input", (), "jsonl", encoding, one_a_line=True)
        is_new = not batch.total
        if is_new:
            total = await asyncio.to_thread(_count, islice(rows, MAX_LINES + 1))
            if not 0 < total <= MAX_LINES:
                raise LlmbusError(f"the input must have 1 to {MAX_LINES:,} lines")
            batch.total = total
        if (is_new or batch.queues is None) and time.time() <= batch.expires_at:
            names = await asyncio.to_thread(model_names, rows)
            batch.queues = await needed_queues(batch, self._its_models(), names)
        self._models = self._its_models()
        return rows

    def _its_models(self) -> Models:
        """A name means the same queue on every gateway that works on the batch."""
        return self._models.only(self._batch.queues or self._models.clients)

    async def _answer(self, lines: Iterator[Line]) -> None:
        batch = self._batch

        async def answer(line: Line) -> Line:
            await self._announce(line)
            tally = self._tallies[line.place] = LineRequests()
            self._early[line.place] = await settle(batch, line, self._models, tally)
            return line

        async with contextlib.aclosing(in_order(lines, answer, _LINES_AT_ONCE)) as results:
            async for line in results:
                if self._is_of_another_space(line):
                    batch.problem = (
                        f"the model was replaced at line {line.number}, and the embeddings of two "
                        "models cannot be compared; send the whole input again"
                    )
                elif await self._record(line, self._early[line.place]):
                    del self._early[line.place]
                    size = batch.output.bytes + batch.errors.bytes
                    if size > MAX_OUTPUT_BYTES and batch.settled < batch.total:
                        limit = f"{MAX_OUTPUT_BYTES:,} bytes"
                        batch.problem = f"its output has passed {limit}; send the rest again"
                if batch.problem:
                    return

    async def _announce(self, line: Line) -> None:
        """A successor must know that the line may have been sent, and must not exist already."""
        async with self._beginning:
            if line.place >= self._batch.reach or time.monotonic() > self._leased_until:
                self._batch.reach = max(self._batch.reach, line.place + _REACH_STEP)
                self._leased_until = 0.0  # if the commit fails, the next line stops here too
                await self._commit_surely()

    def _is_of_another_space(self, line: Line) -> bool:
        ours, found = self._batch.vector_spaces, self._tallies.get(line.place, LineRequests())
        return any(ours.get(queue, its) != its for queue, its in found.vector_spaces.items())

    async def _record(self, line: Line, settled: Settled) -> bool:
        """Returns False if the line would take the room that requests need."""
        batch = self._batch
        if len(settled.data) > self._room:
            await self._commit_surely()  # which deletes replies, and measures again
        if len(settled.data) > self._room:
            batch.problem = (
                f"Redis has no room for results from line {line.number} on; {CURE}, "
                "and send those lines again"
            )
            return False
        self._room -= len(settled.data)
        totals = batch.errors if settled.failed else batch.output
        totals.lines += 1
        totals.bytes += len(settled.data)
        unsaved = self._errors if settled.failed else self._output
        unsaved += settled.data
        tally = self._spend(line)
        batch.vector_spaces = tally.vector_spaces | batch.vector_spaces
        for kind in TOKEN_KINDS:
            used = sum(getattr(usage, kind) for usage in tally.usages.values())
            batch.tokens[kind] = batch.tokens.get(kind, 0) + used
        if len(unsaved) >= PIECE_BYTES:
            await self._commit_surely()
        return True

    def _spend(self, line: Line) -> LineRequests:
        """The next commit lists its requests, so that a successor would delete them too."""
        tally = self._tallies.get(line.place, LineRequests())
        for name, queue in tally.queues.items():
            self._batch.spent.setdefault(queue, []).append(name)
        return tally

    async def _commit_surely(self) -> None:
        await asyncio.shield(self._commit())  # one that was cut short would leave it in doubt

    async def _commit(self) -> None:
        batch = self._batch
        async with self._committing:
            if self._is_in_doubt:  # the totals would include lines that were never stored
                raise Overtaken
            output, errors = bytes(self._output), bytes(self._errors)
            self._output.clear()
            self._errors.clear()
            spent = {queue: names.copy() for queue, names in batch.spent.items()}
            settled, began = batch.settled, time.monotonic()
            self._is_in_doubt = True
            if not await self._batches.commit(batch, output, errors):
                raise Overtaken
            self._is_in_doubt, self._leased_until = False, began + LEASE_SECONDS
            self._tallies = {at: tally for at, tally in self._tallies.items() if at >= settled}
            for queue, names in spent.items():
                await self._forget(queue, names)
                del batch.spent[queue][: len(names)]
            free = await self._batches.room_for_output()
            self._room = free - len(self._output) - len(self._errors)

    async def _forget_what_others_settled(self) -> None:
        """A gateway that was frozen may have sent lines again whose replies had been deleted."""
        stored = await self._batches.get(self._batch.id)
        for place, tally in self._tallies.items():
            for name, queue in tally.queues.items():
                if stored.has_ended or place < stored.settled:
                    await self._forget(queue, [name])

    async def _forget(self, queue: str, names: list[str]) -> None:
        if names and queue in self._models.clients:
            await self._models.clients[queue].forget(*names)

    def _enter(self, status: Ending | Literal["in_progress"]) -> None:
        self._batch.status = status
        self._batch.times.setdefault(status, int(time.time()))

    async def _end(self, ending: Ending) -> None:
        batch, now = self._batch, int(time.time())
        await self._commit()
        for name, totals in batch.files.items():
            if totals.lines:
                about = {"id": name, "filename": f"{name}.jsonl", "purpose": "batch_output"}
                fields: dict[str, Any] = about | {"created_at": now, "bytes": totals.bytes}
                await self._files.publish(File(expires_at=now + batch.kept_seconds, **fields))
        self._enter(ending)
        await self._commit()


def reason_to_stop(batch: BatchRecord) -> Ending | None:
    if batch.problem:
        return "failed"
    if batch.cancelling_at:
        return "cancelled"
    return "expired" if time.time() > batch.expires_at else None


def _count(items: Iterator[object]) -> int:
    return sum(1 for _ in items)
