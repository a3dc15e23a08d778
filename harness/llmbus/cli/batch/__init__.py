"""`llmbus batch`: a reply for every row of a file, in order."""

import asyncio
import signal
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from llmbus.cli import arguments as shared
from llmbus.cli.batch.dry_run import dry_run
from llmbus.cli.batch.input_file import InputFile
from llmbus.cli.batch.job import BatchJob
from llmbus.cli.batch.options import SOME_FAILED, asking_of, build_parser
from llmbus.cli.batch.row_requests import RowRequests
from llmbus.client import LlmbusError
from llmbus.client.relay import Relay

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
            source = InputFile(flags, asking, cleanup)
            return asyncio.run(_run(flags, asking, source, output, cleanup))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LlmbusError(f"{error.filename or flags.output}: {error.strerror}") from None


async def _run(
    flags: Namespace,
    asking: RowRequests,
    source: InputFile,
    output: Path | None,
    cleanup: ExitStack,
) -> int:
    async with Relay(**shared.bus_options(flags)) as client:
        info = await _model(client, flags)  # before the output is touched
        if flags.dry_run:
            await dry_run(client, source, asking, info, is_queued=not flags.channels)
            return 0
        tally = await BatchJob(client, flags, asking, source, output, info, cleanup).run()
    return SOME_FAILED if tally.failed or tally.cancelled else 0


async def _model(client: Relay, flags: Namespace) -> Mapping[str, Any]:
    """Raises if there is no worker, unless the rows are to wait for one."""
    if flags.wait_for_worker and not (status := await client.status()).workers:
        shared.announce_wait(status)
        if not status.last_worker:
            return _OF_ANY_MODEL
        info = msgspec.structs.asdict(status.last_worker)
    else:
        info = await client.info()
    if (task := flags.op or "generate") not in (tasks := info["tasks"]):
        cure = "leave out --op" if "generate" in tasks else f"pass --op {tasks[0]}"
        raise LlmbusError(f"{info['model']} cannot {task}; {cure}")
    return info
