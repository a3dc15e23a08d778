"""The main loop of `llmbus batch`, from where an earlier start stopped to the last row."""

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
from llmbus.cli.batch.output_formats import Delimited, JsonLines, OutputFormat, OutputRow
from llmbus.cli.batch.resume_point import FORMAT, ResumePoint
from llmbus.cli.batch.row_requests import RowRequests
from llmbus.cli.batch.row_results import RowResult
from llmbus.cli.batch.row_sender import RowRange, RowSender, delete_leftovers, new_run
from llmbus.cli.batch.summary import Summary
from llmbus.cli.batch.vector_space import MixedSpacesError, VectorSpace
from llmbus.cli.terminal import error_text, remark
from llmbus.client import BusError, LlmbusError, RequestError
from llmbus.client.batch.rows import Row
from llmbus.client.raw import RawClient
from llmbus.client.streams import final_reply
from llmbus.concurrency import LOOK_AHEAD, cancel_all, in_order

# The terminal shows this many failures, and as many different warnings. The output has them all.
_MAX_SHOWN = 20
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SAVE_SECONDS = 0.2  # The output is synced to disk this often.
_STOP_SECONDS = 2.0  # An interrupted batch waits this long for Redis.


class BatchJob:
    """Sends the rows concurrently, and writes their results in the input's order."""

    def __init__(
        self,
        client: RawClient,
        flags: Namespace,
        requests: RowRequests,
        input_file: InputFile,
        output: Path | None,
        info: Mapping[str, Any],
        cleanup: ExitStack,
    ) -> None:
        self._client = client
        self._flags = flags
        self._requests = requests
        self._input_file = input_file
        self._output = output
        self._suffix = output.suffix.lower() if output else ""
        self._summary = Summary(flags.choices or ())
        self._space = VectorSpace()
        self._warnings: set[str] = set()

        fresh = ResumePoint.new(input_file.digest, info)
        self._validate(self._format_at(fresh))
        self._output_file = OutputFile(
            output,
            fresh,
            cleanup,
            overwrite=flags.overwrite,
            retries_failed=flags.retry_failed,
            is_workbook=self._suffix == ".xlsx",
            former_digests=[input_file.digest_with_guessed_encoding],
        )
        self._format = self._format_at(self._output_file.point)

    async def run(self) -> Summary:
        output_file, total = self._output_file, self._input_file.total
        if output_file.point.rows:
            remark(f"going on after row {output_file.point.rows:,} of {total:,}")
            self._recount()
        await self._space.identify(self._embed_again)
        await self._clear_earlier_runs()
        sender = RowSender(self._client, None if self._flags.channels else output_file.point.run)
        try:
            await self._answer_rows(sender)
        except BaseException as error:
            await self._stop(sender, must_discard=isinstance(error, MixedSpacesError))
            raise
        try:
            await self._save(sender)
        except BusError as error:  # The results matter more than this cleanup.
            remark(f"llmbus: the last replies stay in Redis until they expire: {error}")
        output_file.finish(self._format)
        remark(self._summary.report(can_retry=output_file.path is not None))
        return self._summary

    def _format_at(self, point: ResumePoint) -> OutputFormat:
        """Returns the output's format. A table keeps the columns that `point` began with."""
        if self._suffix not in (*_DELIMITERS, ".xlsx"):
            return JsonLines()
        input_file, op = self._input_file, self._flags.op
        more = list(input_file.result_columns) if point.has_all_columns else []
        more += ["tool_results"] * point.plugins
        thinks = point.reasoning and not op
        inputs = input_file.table_columns()
        columns = Columns(inputs, op, more, reasoning=thinks, notices=point.has_remarks)
        if self._suffix in _DELIMITERS:
            return Delimited(columns, _DELIMITERS[self._suffix])
        # The workbook libraries are slow to import.
        from llmbus.cli.batch.xlsx.writer import Spreadsheet

        return Spreadsheet(columns)

    def _validate(self, output_format: OutputFormat) -> None:
        """Raises if anything rules the job out. It runs before the output is touched."""
        input_file = self._input_file
        output_format.check(input_file.rows, input_file.name)
        if not (self._flags.retry_failed and self._output):
            return
        left = 0
        try:
            for row, written in output_format.read(self._output, iter(input_file.rows)):
                left += not written.is_answered
                self._space.remember(row, written.values)
        except ValueError as error:
            problem = f"{self._output} is not the finished output of {input_file.name}"
            raise LlmbusError(f"{problem}: {error}") from None
        remark(f"asking again for {left:,} of {input_file.total:,} rows")

    def _recount(self) -> None:
        """Reads back the rows of earlier starts, so that the summary covers them too."""
        path, done = (
            self._output_file.path,
            islice(self._input_file.rows, self._output_file.point.rows),
        )
        assert path is not None
        try:
            for row, written in self._format.read(path, done):
                self._summary.add(written.values)
                self._space.remember(row, written.values)
        except ValueError as error:
            problem = f"{path} does not match {self._input_file.name}: {error}"
            raise LlmbusError(f"{problem}; pass --overwrite to start again") from None

    async def _embed_again(self, row: Row) -> RowResult:
        """Embeds a finished row again. It was accepted once, so it may be cut as it was then."""
        fields = {"truncate": True} | self._requests.request(row, self._input_file.rows)
        return RowResult.from_reply(fields, await final_reply(self._client.exchange(fields)))

    async def _clear_earlier_runs(self) -> None:
        """Deletes the requests that earlier starts left in Redis and this one will not collect."""
        output_file, flags = self._output_file, self._flags
        point = output_file.point
        # Format 1 asked for a label's probabilities in a second request, and its embeddings named
        # no vector space. Such replies cannot be reused.
        has_labels = "probabilities" in self._input_file.result_columns
        asks_anew = point.format == 1 and (
            has_labels or flags.op == "embed" or output_file.is_reread
        )
        earlier = output_file.discarded or point
        spans = [RowRange(earlier.run, range(earlier.forgotten, earlier.rows))]
        if output_file.discarded or asks_anew:
            end = earlier.rows + max(earlier.ahead, LOOK_AHEAD * flags.concurrency)
            spans.append(RowRange(earlier.run, range(earlier.rows, end), may_be_running=True))
        if earlier.format == 1 and has_labels:
            spans += [span._replace(part="-scores") for span in spans]
        for span in [] if flags.channels else spans:
            await delete_leftovers(self._client, span)
        output_file.point = replace(
            point,
            format=FORMAT,
            run=new_run() if asks_anew else point.run,
            forgotten=point.rows,
            ahead=max(point.ahead, LOOK_AHEAD * flags.concurrency),
        )
        output_file.save()

    async def _answer_rows(self, sender: RowSender) -> None:
        flags, input_file, output_file = self._flags, self._input_file, self._output_file
        if not output_file.point.bytes:
            output_file.write(self._format.header, rows=0)

        async def settle(
            item: tuple[int, tuple[Row, OutputRow | None]],
        ) -> tuple[Row, RowResult | OutputRow]:
            """Returns the row's earlier result if that was good, and otherwise sends the row."""
            number, (row, earlier) = item
            if earlier and earlier.is_answered:
                return row, earlier
            try:
                result = await sender.answer(number, self._requests.request(row, input_file.rows))
            except RequestError as error:
                result = RowResult.from_error(error)
            if typo_warnings := self._requests.typo_warnings(row, input_file.rows):
                result.reply.warnings = [*typo_warnings, *(result.reply.warnings or ())]
            return row, result

        pairs: Iterator[tuple[Row, OutputRow | None]] = zip(input_file.rows, repeat(None))
        if flags.retry_failed and self._output:
            pairs = self._format.read(self._output, iter(input_file.rows))
        left = islice(enumerate(pairs), output_file.point.rows, None)
        settled = in_order(left, settle, flags.concurrency)
        saving = asyncio.create_task(self._keep_saving(sender))
        try:
            with _progress_bar(shown=self._output is not None) as bar:
                task = bar.add_task("", total=input_file.total, completed=output_file.point.rows)
                async with aclosing(settled):
                    async for row, result in settled:
                        if saving.done():  # Saving only ends if the disk has failed.
                            saving.result()
                        self._write(row, result)
                        bar.advance(task)
        finally:
            await cancel_all([saving])

    def _write(self, row: Row, result: RowResult | OutputRow) -> None:
        if isinstance(result, RowResult):
            self._space.check(row, result)
        written = self._format.encode(row, result) if isinstance(result, RowResult) else result
        self._output_file.write(written.data)
        self._summary.add(written.values)
        if isinstance(result, OutputRow):
            return
        where = self._input_file.place(row)
        if (problem := written.values["error"]) and self._summary.failed <= _MAX_SHOWN:
            remark(f"{where}: {error_text(result.reply.error) if result.reply.error else problem}")
        for warning in result.reply.warnings or ():
            if warning not in self._warnings and len(self._warnings) < _MAX_SHOWN:
                self._warnings.add(warning)
                remark(f"{where}: warning: {warning}")

    async def _keep_saving(self, sender: RowSender) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(BusError):  # A batch outlasts an outage, and the next round tries again.
                await self._save(sender)

    async def _save(self, sender: RowSender) -> None:
        """Saves the resume point, and then deletes the replies of the rows that it covers.

        Redis keeps a reply until its row is safe on disk, so that no kill has a row computed twice.
        """
        safe = self._output_file.save()
        await sender.forget(before=safe)
        self._output_file.point = replace(self._output_file.point, forgotten=safe)

    async def _stop(self, sender: RowSender, *, must_discard: bool) -> None:
        """Saves what it can after an interruption or an error.

        Requests go on running for the next start, unless that could not use their replies.
        """
        output_file = self._output_file
        with suppress(BusError, OSError):  # TimeoutError is an OSError.
            async with asyncio.timeout(_STOP_SECONDS):
                await self._save(sender)
                if must_discard or not output_file.path:
                    await sender.forget()
        if must_discard:
            output_file.point = replace(output_file.point, run=new_run())
            output_file.save()
        if output_file.path:
            done = f"{output_file.point.rows:,} of {self._input_file.total:,}"
            remark(f"stopped after row {done}; the same command goes on")


def _progress_bar(*, shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    shown = console.is_terminal and (shown or not sys.stdout.isatty())
    return Progress(*columns, console=console, disable=not shown, redirect_stdout=False)
