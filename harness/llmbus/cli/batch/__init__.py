"""`llmbus batch`: a reply for every row of a file, in order."""

import argparse
import asyncio
import csv
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from llmbus.cli import arguments as shared
from llmbus.cli.batch.answering import Result, answer
from llmbus.cli.batch.asking import Asking
from llmbus.cli.batch.dry_run import dry_run
from llmbus.cli.batch.layouts import JsonLines, Layout, Table, Written
from llmbus.cli.batch.options import SOME_FAILED, asking_of, build_parser
from llmbus.cli.batch.results import Results, ResumePoint
from llmbus.cli.batch.source import Source
from llmbus.cli.terminal import remark
from llmbus.client import LlmbusError, RequestError
from llmbus.client.batch.rows import Row
from llmbus.client.relay import Relay
from llmbus.concurrency import in_order

_MOST_SHOWN = 20  # failures; the output has them all
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OF_ANY_MODEL: dict[str, Any] = {"reasoning_markers": True, "plugins": True}  # while none is known


def main(arguments: Sequence[str]) -> int:
    parser = build_parser()
    flags = parser.parse_args(arguments)
    asking = asking_of(parser, flags)
    output = None if flags.output == Path("-") else flags.output
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if output and output.is_file() and flags.input != "-" and output.samefile(flags.input):
            raise LlmbusError("the output would replace the input; give it another name")
        with ExitStack() as cleanup:
            source = Source(flags, asking, cleanup)
            return asyncio.run(_Batch(flags, asking, source, output).run(cleanup))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LlmbusError(f"{error.filename or flags.output}: {error.strerror}") from None


class _Batch:
    def __init__(
        self, flags: argparse.Namespace, asking: Asking, source: Source, output: Path | None
    ) -> None:
        self._flags = flags
        self._asking = asking
        self._source = source
        self._output = output
        self._client = Relay(**shared.bus_options(flags))

    async def run(self, cleanup: ExitStack) -> int:
        flags, source = self._flags, self._source
        async with self._client:
            info = await self._model()  # before the output is touched
            if flags.dry_run:
                await dry_run(self._client, source, self._asking, info)
                return 0
            fresh = ResumePoint.new(source.digest, info)
            if flags.retry_failed:
                self._check_earlier(self._layout(fresh))
            results = Results(
                self._output, fresh, cleanup, overwrite=flags.overwrite, redoes=flags.retry_failed
            )
            point = results.point
            if point.rows:
                remark(f"going on after row {point.rows:,} of {source.total:,}")
            try:
                await self._answer_rows(results, cleanup)
            except (KeyboardInterrupt, asyncio.CancelledError, LlmbusError):
                if results.resumable:
                    done = f"{point.rows:,} of {source.total:,}"
                    remark(f"stopped after row {done}; the same command goes on")
                raise
        results.finish()
        answered = point.rows - point.failed - point.cancelled
        cancelled = f", {point.cancelled:,} cancelled by another client" if point.cancelled else ""
        cure = "; --retry-failed asks again for those" if point.failed and results.resumable else ""
        remark(f"{answered:,} rows answered, {point.failed:,} failed{cancelled}{cure}")
        return SOME_FAILED if point.failed else 0

    async def _model(self) -> Mapping[str, Any]:
        """Raises if there is no worker, unless the rows are to wait for one."""
        flags = self._flags
        if flags.wait_for_worker and not (status := await self._client.status()).workers:
            shared.announce_wait(status)
            last = status.last_worker
            info = msgspec.structs.asdict(last) if last else _OF_ANY_MODEL
        else:
            info = await self._client.info()
        task = flags.op or "generate"
        if task not in (tasks := info.get("tasks", [task])):
            cure = "leave out --op" if "generate" in tasks else f"pass --op {tasks[0]}"
            raise LlmbusError(f"{info['model']} cannot {task}; {cure}")
        return info

    def _layout(self, point: ResumePoint) -> Layout:
        source = self._source
        if not (delimiter := _DELIMITERS.get(self._output.suffix.lower() if self._output else "")):
            return JsonLines()
        more = list(source.result_columns) if point.has_all_columns else []
        if point.plugins:
            more.append("tool_results")
        inputs, op = list(source.columns), self._flags.op
        return Table(inputs, delimiter, op, more, reasoning=point.reasoning and not op)

    def _earlier(self, layout: Layout, cleanup: ExitStack) -> Iterator[tuple[Row, Written]]:
        assert self._output is not None
        file = cleanup.enter_context(self._output.open(encoding="utf-8-sig", newline=""))
        return layout.read(file, iter(self._source.rows))

    def _check_earlier(self, layout: Layout) -> None:
        with ExitStack() as cleanup:
            try:
                failed = sum(each.failed for _, each in self._earlier(layout, cleanup))
            except (ValueError, csv.Error) as error:
                problem = f"{self._output} is not the finished output of {self._source.name}"
                raise LlmbusError(f"{problem}: {error}") from None
        remark(f"asking again for {failed:,} of {self._source.total:,} rows")

    async def _answer_rows(self, results: Results, cleanup: ExitStack) -> None:
        flags, source, point = self._flags, self._source, results.point
        layout = self._layout(point)
        if not point.bytes:
            results.write(layout.header, rows=0)
        # A named request outlives this process, and its reply waits in the queue for the next one.
        run = point.run if results.resumable and not flags.channels else None

        async def settle(
            item: tuple[int, tuple[Row, Written | None]],
        ) -> tuple[Row, Result | Written]:
            number, (row, earlier) = item
            if earlier and not earlier.failed:
                return row, earlier
            try:
                fields = self._asking.request(row, source.rows)
            except RequestError as error:
                return row, Result.of(error)
            name = run and f"{run}-{number}"
            return row, await answer(
                self._client, fields, name, score_choices=point.has_all_columns
            )

        afresh = zip(source.rows, repeat(None))
        pairs: Iterator[tuple[Row, Written | None]]
        pairs = self._earlier(layout, cleanup) if flags.retry_failed else afresh
        settled = in_order(islice(enumerate(pairs), point.rows, None), settle, flags.concurrency)
        with _progress_bar(shown=self._output is not None) as bar:
            task = bar.add_task("", total=source.total, completed=point.rows)
            async with aclosing(settled):
                async for row, result in settled:
                    self._write(results, layout, row, result)
                    bar.advance(task)

    def _write(self, results: Results, layout: Layout, row: Row, result: Result | Written) -> None:
        if isinstance(result, Written):
            results.write(result.data)
            return
        results.point.cancelled += result.reply.finish_reason == "cancelled"
        results.write(layout.encode(row, result), failed=result.problem is not None)
        if result.problem and results.point.failed <= _MOST_SHOWN:
            remark(f"{self._source.name}, line {row.line}: {result.problem.message}")


def _progress_bar(*, shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    shown = console.is_terminal and (shown or not sys.stdout.isatty())
    return Progress(*columns, console=console, disable=not shown, redirect_stdout=False)
