"""Works on open batches, in the background of any gateway."""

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
from llmbus.client.batch.rows import Rows
from llmbus.concurrency import cancel_all, in_order
from llmbus.gateway.batches.files import PIECE_BYTES, File, Files
from llmbus.gateway.batches.lines import Line, Settled, read_lines, refused, settle
from llmbus.gateway.batches.store import TOKEN_KINDS, Batch, Batches, Ending
from llmbus.gateway.caller import Tally
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import Models

log = logging.getLogger(__name__)

MAX_LINES = 200_000
MAX_OUTPUT_BYTES = 1 << 30
_BATCHES_AT_ONCE = 4  # in one gateway
_LINES_AT_ONCE = 64  # of one batch
_BEAT_SECONDS = 0.5


class _Overtaken(Exception):
    """Another gateway has committed since this one read the batch."""


class BatchService:
    def __init__(self, models: Models, batches: Batches, files: Files) -> None:
        self._parts = models, batches, files
        self._batches = batches
        self._running: dict[str, asyncio.Task[None]] = {}

    async def run(self) -> None:
        try:
            while True:
                # Also where an ACL allows no batches: the routes say so to whoever tries.
                with contextlib.suppress(BusError):
                    await self._claim_some()
                await asyncio.sleep(2 * _BEAT_SECONDS)
        finally:
            await cancel_all(list(self._running.values()))

    async def _claim_some(self) -> None:
        self._running = {name: task for name, task in self._running.items() if not task.done()}
        for name in await self._batches.open.names():
            is_due = name not in self._running and await self._is_due(name)
            if is_due and await self._batches.claim(name):
                self._running[name] = asyncio.create_task(self._work_on(name))

    async def _is_due(self, name: str) -> bool:
        """One that is to end need not wait for its turn."""
        try:
            batch = await self._batches.get(name)
        except ApiError as error:  # it is gone, or a newer gateway's
            if error.status == 404:
                await self._batches.open.remove(name)
            return False
        return len(self._running) < _BATCHES_AT_ONCE or _reason_to_stop(batch) is not None

    async def _work_on(self, name: str) -> None:
        """Whatever goes wrong, the lease lapses and some gateway goes on from the last commit."""
        try:
            batch = await self._batches.get(name)
            if not batch.has_ended:
                await _Run(batch, *self._parts).to_the_end()
            await self._batches.open.remove(name)
        except (_Overtaken, LlmbusError) as error:
            log.warning("leaving %s for now: %s", name, str(error) or "another gateway has it")
        except Exception:
            log.exception("working on %s failed", name)


class _Run:
    def __init__(self, batch: Batch, models: Models, batches: Batches, files: Files) -> None:
        self._batch = batch
        self._models = models
        self._batches = batches
        self._files = files
        self._output = bytearray()  # since the last commit
        self._errors = bytearray()  # likewise
        self._under_way: dict[int, Tally] = {}  # by line
        self._early: dict[int, Settled] = {}  # likewise: those that wait for an earlier line
        self._committing = asyncio.Lock()
        self._is_in_doubt = False

    async def to_the_end(self) -> None:
        with tempfile.TemporaryFile() as copy:
            working = asyncio.create_task(self._work(copy))
            try:
                while not (await asyncio.wait([working], timeout=_BEAT_SECONDS))[0]:
                    await self._commit()  # which renews the lease
            finally:
                await cancel_all([working])
        await self._end(working.result())

    async def _work(self, copy: BinaryIO) -> Ending:
        batch = self._batch
        try:
            rows = await self._read_input(copy)
        except (BusError, OSError):  # neither Redis nor this host's disk is the batch's fault
            raise
        except Exception as error:  # or every gateway would try it again, for ever
            batch.problem = (
                str(error) if isinstance(error, LlmbusError) else "the input is unreadable"
            )
            log.info("%s failed: %r", batch.id, error)
            return "failed"
        self._enter("in_progress")
        if not batch.ending:
            await self._answer_until_stopped(await self._unsettled(rows))
            batch.ending = "completed" if batch.settled == batch.total else _reason_to_stop(batch)
        if batch.ending is None:
            batch.ending = "failed"
            batch.problem = f"its output has passed {MAX_OUTPUT_BYTES:,} bytes; send the rest again"
        if batch.ending != "completed":
            await self._close_the_rest(await self._unsettled(rows))
        return batch.ending

    async def _unsettled(self, rows: Rows) -> Iterator[Line]:
        """The others are read too, for their ids, and that takes long."""
        lines = read_lines(rows, self._batch.endpoint)
        await asyncio.to_thread(_count, islice(lines, self._batch.settled))
        return lines

    async def _answer_until_stopped(self, lines: Iterator[Line]) -> None:
        answering = asyncio.create_task(self._answer(lines))
        try:
            while not (answering.done() or _reason_to_stop(self._batch)):
                await asyncio.wait([answering], timeout=_BEAT_SECONDS / 5)
        finally:
            await cancel_all([answering])
        if not answering.cancelled():
            answering.result()

    async def _close_the_rest(self, lines: Iterator[Line]) -> None:
        for tally in self._under_way.values():
            await tally.cancel()
        code = f"batch_{self._batch.ending}"
        for line in lines:
            early = self._early.pop(line.number, None)
            await self._record(early or refused(self._batch, line, code, "the batch ended first"))

    async def _read_input(self, copy: BinaryIO) -> Rows:
        batch = self._batch
        async for piece in self._files.content(await self._files.get(batch.input_file_id)):
            copy.write(piece)
        copy.seek(0)
        found = await asyncio.to_thread(find_encoding, copy, "the input")
        # Nobody would see a notice of a guess, so other bytes fail their own lines.
        encoding = found if is_unicode(found) else "utf-8"
        # A line's number names its request, so two cannot share one.
        rows = Rows(copy, "the input", (), "jsonl", encoding, one_a_line=True)
        if not batch.total:
            total = await asyncio.to_thread(_count, islice(rows, MAX_LINES + 1))
            if not 0 < total <= MAX_LINES:
                raise LlmbusError(f"the input must have 1 to {MAX_LINES:,} lines")
            batch.total = total
        return rows

    async def _answer(self, lines: Iterator[Line]) -> None:
        async def answer(line: Line) -> int:
            tally = self._under_way[line.number] = Tally()
            self._early[line.number] = await settle(self._batch, line, self._models, tally)
            del self._under_way[line.number]
            return line.number

        async with contextlib.aclosing(in_order(lines, answer, _LINES_AT_ONCE)) as results:
            async for number in results:
                await self._record(self._early.pop(number))
                if self._batch.output.bytes + self._batch.errors.bytes > MAX_OUTPUT_BYTES:
                    return

    async def _record(self, settled: Settled) -> None:
        batch = self._batch
        totals = batch.errors if settled.failed else batch.output
        totals.lines += 1
        totals.bytes += len(settled.data)
        unsaved = self._errors if settled.failed else self._output
        unsaved += settled.data
        for kind in TOKEN_KINDS:
            used = sum(getattr(usage, kind) for usage in settled.tally.usages.values())
            batch.tokens[kind] = batch.tokens.get(kind, 0) + used
        if len(unsaved) >= PIECE_BYTES:
            await asyncio.shield(self._commit())  # one that was cut short would leave it in doubt

    async def _commit(self) -> None:
        async with self._committing:
            if self._is_in_doubt:  # the totals would include lines that were never stored
                raise _Overtaken
            output, errors = bytes(self._output), bytes(self._errors)
            self._output.clear()
            self._errors.clear()
            self._is_in_doubt = True
            if not await self._batches.commit(self._batch, output, errors):
                raise _Overtaken
            self._is_in_doubt = False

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


def _reason_to_stop(batch: Batch) -> Ending | None:
    if batch.cancelling_at:
        return "cancelled"
    return "expired" if time.time() > batch.expires_at else None


def _count(items: Iterator[object]) -> int:
    return sum(1 for _ in items)
