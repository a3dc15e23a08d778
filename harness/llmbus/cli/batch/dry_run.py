"""What a batch would ask, and how many tokens that is."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from llmbus.cli.batch.input_file import InputFile
from llmbus.cli.batch.row_requests import RowRequests
from llmbus.cli.batch.row_results import RowResult
from llmbus.cli.batch.row_sender import Replies, new_run
from llmbus.cli.terminal import remark, write
from llmbus.client import RequestError
from llmbus.client.batch.rows import Row
from llmbus.client.relay import Relay
from llmbus.concurrency import in_order

_SHOWN, _COUNTED = 3, 300  # rows


async def dry_run(
    client: Relay,
    source: InputFile,
    asking: RowRequests,
    info: Mapping[str, Any],
    *,
    is_queued: bool,
) -> None:
    replies = Replies(client, new_run() if is_queued else None)
    try:
        await _report(replies, source, asking, info)
    finally:
        await replies.forget()


async def _report(
    replies: Replies, source: InputFile, asking: RowRequests, info: Mapping[str, Any]
) -> None:
    async def measure(item: tuple[int, Row]) -> tuple[Row, RowResult, str]:
        number, row = item
        try:
            fields = asking.request(row, source.rows)
        except RequestError as error:
            return row, RowResult.of(error), ""
        # A model that embeds counts tokens only as it reads them.
        result = await replies.answer(number, fields | {"op": asking.op or "tokenize"})
        return row, result, result.reply.text or str(fields.get("input") or fields.get("documents"))

    step = -(-source.total // _COUNTED)
    sample = ((n, row) for n, row in enumerate(source.rows) if n < _SHOWN or n % step == 0)
    counts: list[int] = []
    failed = 0
    async with aclosing(in_order(sample, measure, 16)) as measured:
        async for row, result, prompt in measured:
            reply, is_shown = result.reply, len(counts) + failed < _SHOWN
            if result.problem:
                failed += 1
                remark(f"{source.name}, line {row.line}: {result.problem.message}")
                continue
            counts.append(reply.usage.prompt_tokens if reply.usage else reply.count or 0)
            if is_shown:
                for warning in *asking.misspelt(row, source.rows), *(reply.warnings or ()):
                    remark(f"{source.name}, line {row.line}: warning: {warning}")
                write(f"--- line {row.line}, {counts[-1]:,} tokens\n{prompt}\n")
    looked_at = len(counts) + failed
    total = f"{round(sum(counts) * source.total / looked_at):,} prompt tokens"
    total = total if looked_at == source.total else f"about {total}, from {looked_at} rows"
    context = info.get("limits", {}).get("max_context", 0)
    longest = f"the longest has {max(counts, default=0):,}, and the context holds {context:,}"
    write(f"--- {source.total:,} rows, {total}; {longest}\n")
