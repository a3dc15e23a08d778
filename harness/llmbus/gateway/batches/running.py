"""Works on open batches, in the background of any gateway."""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO, Literal

from llmbus.client import BusError, LlmbusError
from llmbus.client.batch.encodings import find_encoding, guessed
from llmbus.client.batch.rows import Rows
from llmbus.client.batch.running import in_order
from llmbus.concurrency import cancel_all
from llmbus.gateway.batches.files import PIECE_BYTES, File, Files
from llmbus.gateway.batches.lines import Line, Settled, read_lines, refused, settle
from llmbus.gateway.batches.store import TOKEN_KINDS, Batch, Batches, Ending
from llmbus.gateway.caller import Tally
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
            if name in self._running:
                continue
            is_due = len(self._running) < _BATCHES_AT_ONCE or await self._is_to_end(name)
            if is_due and await self._batches.claim(name):
                self._running[name] = asyncio.create_task(self._work_on(name))

    async def _is_to_end(self, name: str) -> bool:
        """Such a batch need not wait for its turn."""
        with contextlib.suppress(LlmbusError):
            return _reason_to_stop(await self._batches.get(name)) is not None
        return False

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
        self._unsaved = bytearray(), bytearray()  # lines of output, and of errors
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
        except BusError:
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
            batch.ending = (
                "completed" if sum(batch.counts) == batch.total else _reason_to_stop(batch)
            )
        if batch.ending is None:
            batch.ending = "failed"
            batch.problem = f"its output has passed {MAX_OUTPUT_BYTES:,} bytes; send the rest again"
        if batch.ending != "completed":
            await self._close_the_rest(await self._unsettled(rows))
        return batch.ending

    async def _unsettled(self, rows: Rows) -> Iterator[Line]:
        """The others are read too, for their ids, and that takes long."""
        lines = read_lines(rows, self._batch.endpoint)
        await asyncio.to_thread(deque, islice(lines, sum(self._batch.counts)), 0)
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
        rows = Rows(copy, "the input", (), "jsonl", "utf-8" if guessed("", found) else found)
        if not batch.total:
            total = await asyncio.to_thread(lambda: sum(1 for _ in islice(rows, MAX_LINES + 1)))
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
                if sum(self._batch.sizes) > MAX_OUTPUT_BYTES:
                    return

    async def _record(self, settled: Settled) -> None:
        batch, unsaved = self._batch, self._unsaved[settled.failed]
        unsaved += settled.data
        batch.counts[settled.failed] += 1
        batch.sizes[settled.failed] += len(settled.data)
        for kind in TOKEN_KINDS:
            used = sum(getattr(usage, kind) for usage in settled.tally.usages.values())
            batch.tokens[kind] = batch.tokens.get(kind, 0) + used
        if len(unsaved) >= PIECE_BYTES:
            await asyncio.shield(self._commit())  # one that was cut short would leave it in doubt

    async def _commit(self) -> None:
        async with self._committing:
            outputs, errors = map(bytes, self._unsaved)
            for lines in self._unsaved:
                lines.clear()
            # After one that failed, the counts would include lines that were never stored.
            may_commit, self._is_in_doubt = not self._is_in_doubt, True
            if not (may_commit and await self._batches.commit(self._batch, outputs, errors)):
                raise _Overtaken
            self._is_in_doubt = False

    def _enter(self, status: Ending | Literal["in_progress"]) -> None:
        self._batch.status = status
        self._batch.times.setdefault(status, int(time.time()))

    async def _end(self, ending: Ending) -> None:
        batch, now = self._batch, int(time.time())
        await self._commit()
        for name, size in zip(batch.file_ids, batch.sizes, strict=True):
            if size:
                about = {"id": name, "filename": f"{name}.jsonl", "purpose": "batch_output"}
                fields: dict[str, Any] = about | {"created_at": now, "bytes": size}
                await self._files.publish(File(expires_at=now + batch.kept_seconds, **fields))
        self._enter(ending)
        await self._commit()


def _reason_to_stop(batch: Batch) -> Ending | None:
    if batch.cancelling_at:
        return "cancelled"
    return "expired" if time.time() > batch.expires_at else None
