"""`llmbus batch --dry-run`: shows the first prompts, and estimates the tokens from a sample."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from llmbus.cli.batch.input_file import InputFile
from llmbus.cli.batch.row_requests import RowRequests
from llmbus.cli.batch.row_results import RowResult
from llmbus.cli.batch.row_sender import RowSender, new_run
from llmbus.cli.terminal import remark, write
from llmbus.client import RequestError
from llmbus.client.batch.rows import Row
from llmbus.client.raw import RawClient
from llmbus.concurrency import in_order

_SHOWN, _COUNTED = 3, 300  # So many rows are shown, and about so many are counted.


async def dry_run(
    client: RawClient,
    input_file: InputFile,
    requests: RowRequests,
    info: Mapping[str, Any],
    *,
    is_queued: bool,
) -> None:
    sender = RowSender(client, new_run() if is_queued else None)
    try:
        await _report(sender, input_file, requests, info)
    finally:
        await sender.forget()


async def _report(
    sender: RowSender, input_file: InputFile, requests: RowRequests, info: Mapping[str, Any]
) -> None:
    async def measure(item: tuple[int, Row]) -> tuple[Row, RowResult, str]:
        number, row = item
        try:
            fields = requests.request(row, input_file.rows)
        except RequestError as error:
            return row, RowResult.from_error(error), ""
        # An embedding model cannot only tokenize, so it runs the real request.
        result = await sender.answer(number, fields | {"op": requests.op or "tokenize"})
        return row, result, result.reply.text or str(fields.get("input") or fields.get("documents"))

    step = -(-input_file.total // _COUNTED)
    sample = ((n, row) for n, row in enumerate(input_file.rows) if n < _SHOWN or n % step == 0)
    counts: list[int] = []
    failed = 0
    async with aclosing(in_order(sample, measure, 16)) as measured:
        async for row, result, prompt in measured:
            reply, is_shown = result.reply, len(counts) + failed < _SHOWN
            if result.problem:
                failed += 1
                remark(f"{input_file.place(row)}: {result.problem.message}")
                continue
            counts.append(reply.usage.prompt_tokens if reply.usage else reply.count or 0)
            if is_shown:
                for warning in (
                    *requests.typo_warnings(row, input_file.rows),
                    *(reply.warnings or ()),
                ):
                    remark(f"{input_file.place(row)}: warning: {warning}")
                write(f"--- line {row.line}, {counts[-1]:,} tokens\n{prompt}\n")
    looked_at = len(counts) + failed
    total = f"{round(sum(counts) * input_file.total / looked_at):,} prompt tokens"
    total = total if looked_at == input_file.total else f"about {total}, from {looked_at} rows"
    context = info.get("limits", {}).get("max_context", 0)
    longest = f"the longest has {max(counts, default=0):,}, and the context holds {context:,}"
    write(f"--- {input_file.total:,} rows, {total}; {longest}\n")
