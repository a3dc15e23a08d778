"""Takes a batch from where it stands to its last row."""

import asyncio
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, aclosing, suppress
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from llmbus.cli.batch.columns import Columns
from llmbus.cli.batch.input_file import InputFile
from llmbus.cli.batch.output_file import OutputFile
from llmbus.cli.batch.output_formats import Delimited, JsonLines, OutputFormat, Written
from llmbus.cli.batch.resume_point import FORMAT, ResumePoint
from llmbus.cli.batch.row_requests import RowRequests
from llmbus.cli.batch.row_results import RowResult
from llmbus.cli.batch.row_sender import Replies, RowRange, new_run, sweep
from llmbus.cli.batch.summary import Summary
from llmbus.cli.batch.vector_space import MixedSpacesError, VectorSpace
from llmbus.cli.terminal import explained, remark
from llmbus.client import BusError, LlmbusError, RequestError
from llmbus.client.batch.rows import Row
from llmbus.client.relay import Relay
from llmbus.client.streams import last
from llmbus.concurrency import LOOK_AHEAD, cancel_all, in_order

_MOST_SHOWN = 20  # failures, and different warnings; the output has them all
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SAVE_SECONDS = 0.2  # between two waits for the disk
_FAREWELL_SECONDS = 2.0  # for which an interrupted batch waits for Redis


class BatchJob:
    def __init__(
        self,
        client: Relay,
        flags: Namespace,
        asking: RowRequests,
        source: InputFile,
        output: Path | None,
        info: Mapping[str, Any],
        cleanup: ExitStack,
    ) -> None:
        self._client = client
        self._flags = flags
        self._asking = asking
        self._source = source
        self._output = output
        self._suffix = output.suffix.lower() if output else ""
        self._tally = Summary(flags.choices or ())
        self._space = VectorSpace()
        self._warnings: set[str] = set()

        fresh = ResumePoint.new(source.digest, info)
        self._survey(self._layout_at(fresh))
        self._results = OutputFile(
            output,
            fresh,
            cleanup,
            overwrite=flags.overwrite,
            redoes=flags.retry_failed,
            is_workbook=self._suffix == ".xlsx",
            former_digests=[source.digest_with_guessed_encoding],
        )
        self._layout = self._layout_at(self._results.point)

    async def run(self) -> Summary:
        results, total = self._results, self._source.total
        if results.point.rows:
            remark(f"going on after row {results.point.rows:,} of {total:,}")
            self._recount()
        await self._space.identify(self._ask_aside)
        await self._take_over()
        replies = Replies(self._client, None if self._flags.channels else results.point.run)
        try:
            await self._answer_rows(replies)
        except BaseException as error:
            await self._stop(replies, is_spoiled=isinstance(error, MixedSpacesError))
            raise
        try:
            await self._save(replies)
        except BusError as error:  # the results matter more
            remark(f"llmbus: the last replies stay in Redis until they expire: {error}")
        results.finish(self._layout)
        remark(self._tally.summary(can_retry=results.path is not None))
        return self._tally

    def _layout_at(self, point: ResumePoint) -> OutputFormat:
        if self._suffix not in (*_DELIMITERS, ".xlsx"):
            return JsonLines()
        source, op = self._source, self._flags.op
        more = list(source.result_columns) if point.has_all_columns else []
        more += ["tool_results"] * point.plugins
        thinks = point.reasoning and not op
        inputs = source.table_columns()
        columns = Columns(inputs, op, more, reasoning=thinks, remarks=point.has_remarks)
        if self._suffix in _DELIMITERS:
            return Delimited(columns, _DELIMITERS[self._suffix])
        from llmbus.cli.batch.xlsx.writer import Spreadsheet  # its libraries are slow to import

        return Spreadsheet(columns)

    def _survey(self, layout: OutputFormat) -> None:
        """Whatever rules the job out is found before the output is touched."""
        source = self._source
        layout.check(source.rows, source.name)
        if not (self._flags.retry_failed and self._output):
            return
        left = 0
        try:
            for row, written in layout.read(self._output, iter(source.rows)):
                left += not written.is_answered
                self._space.note(row, written.values)
        except ValueError as error:
            problem = f"{self._output} is not the finished output of {source.name}"
            raise LlmbusError(f"{problem}: {error}") from None
        remark(f"asking again for {left:,} of {source.total:,} rows")

    def _recount(self) -> None:
        """The summary covers the rows of earlier starts too."""
        path, done = self._results.path, islice(self._source.rows, self._results.point.rows)
        assert path is not None
        try:
            for row, written in self._layout.read(path, done):
                self._tally.add(written.values)
                self._space.note(row, written.values)
        except ValueError as error:
            problem = f"{path} does not match {self._source.name}: {error}"
            raise LlmbusError(f"{problem}; pass --overwrite to start again") from None

    async def _ask_aside(self, row: Row) -> RowResult:
        """The row was accepted once, so it may be cut as it was then."""
        fields = {"truncate": True} | self._asking.request(row, self._source.rows)
        return RowResult.judged(fields, await last(self._client.exchange(fields)))

    async def _take_over(self) -> None:
        """Clears Redis of what earlier starts left there and this one will not collect."""
        results, flags = self._results, self._flags
        point = results.point
        # Format 1 asked for a label's probabilities apart, and its embeddings named no space.
        has_labels = "probabilities" in self._source.result_columns
        asks_anew = point.format == 1 and (has_labels or flags.op == "embed" or results.is_reread)
        earlier = results.discarded or point
        spans = [RowRange(earlier.run, range(earlier.forgotten, earlier.rows))]
        if results.discarded or asks_anew:
            end = earlier.rows + max(earlier.ahead, LOOK_AHEAD * flags.concurrency)
            spans.append(RowRange(earlier.run, range(earlier.rows, end), may_be_running=True))
        if earlier.format == 1 and has_labels:
            spans += [span._replace(part="-scores") for span in spans]
        for span in [] if flags.channels else spans:
            await sweep(self._client, span)
        results.point = replace(
            point,
            format=FORMAT,
            run=new_run() if asks_anew else point.run,
            forgotten=point.rows,
            ahead=max(point.ahead, LOOK_AHEAD * flags.concurrency),
        )
        results.save()

    async def _answer_rows(self, replies: Replies) -> None:
        flags, source, results = self._flags, self._source, self._results
        if not results.point.bytes:
            results.write(self._layout.header, rows=0)

        async def settle(
            item: tuple[int, tuple[Row, Written | None]],
        ) -> tuple[Row, RowResult | Written]:
            number, (row, earlier) = item
            if earlier and earlier.is_answered:
                return row, earlier
            try:
                result = await replies.answer(number, self._asking.request(row, source.rows))
            except RequestError as error:
                result = RowResult.of(error)
            if misspelt := self._asking.misspelt(row, source.rows):
                result.reply.warnings = [*misspelt, *(result.reply.warnings or ())]
            return row, result

        pairs: Iterator[tuple[Row, Written | None]] = zip(source.rows, repeat(None))
        if flags.retry_failed and self._output:
            pairs = self._layout.read(self._output, iter(source.rows))
        left = islice(enumerate(pairs), results.point.rows, None)
        settled = in_order(left, settle, flags.concurrency)
        saving = asyncio.create_task(self._keep_saving(replies))
        try:
            with _progress_bar(shown=self._output is not None) as bar:
                task = bar.add_task("", total=source.total, completed=results.point.rows)
                async with aclosing(settled):
                    async for row, result in settled:
                        if saving.done():  # the disk has failed
                            saving.result()
                        self._write(row, result)
                        bar.advance(task)
        finally:
            await cancel_all([saving])

    def _write(self, row: Row, result: RowResult | Written) -> None:
        if isinstance(result, RowResult):
            self._space.check(row, result)
        written = self._layout.encode(row, result) if isinstance(result, RowResult) else result
        self._results.write(written.data)
        self._tally.add(written.values)
        if isinstance(result, Written):
            return
        where = f"{self._source.name}, line {row.line}"
        if (problem := written.values["error"]) and self._tally.failed <= _MOST_SHOWN:
            remark(f"{where}: {explained(result.reply.error) if result.reply.error else problem}")
        for warning in result.reply.warnings or ():
            if warning not in self._warnings and len(self._warnings) < _MOST_SHOWN:
                self._warnings.add(warning)
                remark(f"{where}: warning: {warning}")

    async def _keep_saving(self, replies: Replies) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(BusError):  # a batch outlasts an outage, and the next round tries again
                await self._save(replies)

    async def _save(self, replies: Replies) -> None:
        """Redis keeps a reply until its row is safe here, so that no kill has it computed twice."""
        safe = self._results.save()
        await replies.forget(before=safe)
        self._results.point = replace(self._results.point, forgotten=safe)

    async def _stop(self, replies: Replies, *, is_spoiled: bool) -> None:
        """Requests go on running for the next start, unless that has no use for their replies."""
        results = self._results
        with suppress(BusError, OSError):  # a timeout is one of these
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self._save(replies)
                if is_spoiled or not results.path:
                    await replies.forget()
        if is_spoiled:
            results.point = replace(results.point, run=new_run())
            results.save()
        if results.path:
            done = f"{results.point.rows:,} of {self._source.total:,}"
            remark(f"stopped after row {done}; the same command goes on")


def _progress_bar(*, shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    shown = console.is_terminal and (shown or not sys.stdout.isatty())
    return Progress(*columns, console=console, disable=not shown, redirect_stdout=False)
