"""`llmbus batch`: writes a reply for every row of a file, in order, and resumes after a stop.

`input_file.py` reads the rows, which are a folder's pages in `folder_rows.py`, and
`row_requests.py` makes a request of each. `job.py` sends them through `row_sender.py`, encodes the
results with `output_formats.py`, and appends them to `output_file.py`. The gateway's `/v1/batches`
is separate, and shares only `client/batch/`.
"""

import asyncio
import signal
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from llmbus.cli import client_flags as shared
from llmbus.cli.batch.dry_run import dry_run
from llmbus.cli.batch.input_file import InputFile
from llmbus.cli.batch.job import BatchJob
from llmbus.cli.batch.options import SOME_FAILED, build_parser, row_requests_from
from llmbus.cli.batch.row_requests import RowRequests
from llmbus.client import LlmbusError
from llmbus.client.raw import RawClient

_UNKNOWN_MODEL_INFO: dict[str, Any] = {
    "reasoning_markers": True,
    "plugins": True,
    "inputs": ["text", "image"],
}  # Until a model is known, a table gets every column that a model might need.


def main(arguments: Sequence[str]) -> int:
    parser = build_parser()
    flags = parser.parse_args(arguments)
    requests = row_requests_from(parser, flags)
    output = None if flags.output == Path("-") else flags.output
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if output and output.is_file() and flags.input != "-" and output.samefile(flags.input):
            raise LlmbusError("the output would replace the input; give it another name")
        with ExitStack() as cleanup:
            input_file = InputFile(flags, requests, cleanup)
            client = RawClient(**shared.bus_options(flags))
            return asyncio.run(_run(client, flags, requests, input_file, output, cleanup))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LlmbusError(f"{error.filename or flags.output}: {error.strerror}") from None


async def _run(
    client: RawClient,
    flags: Namespace,
    requests: RowRequests,
    input_file: InputFile,
    output: Path | None,
    cleanup: ExitStack,
) -> int:
    async with client:
        # This may fail, so it comes before the output is touched.
        info = await _model_info(client, flags)
        if input_file.needs_sight and "image" not in info.get("inputs", ()):
            raise LlmbusError(f"{info['model']} reads only text; serve a model that sees")
        if flags.dry_run:
            await dry_run(client, input_file, requests, info, is_queued=not flags.channels)
            return 0
        summary = await BatchJob(client, flags, requests, input_file, output, info, cleanup).run()
    return SOME_FAILED if summary.failed or summary.cancelled else 0


async def _model_info(client: RawClient, flags: Namespace) -> Mapping[str, Any]:
    """Returns the worker's `info`, and checks that its model can do the task.

    Raises if there is no worker, unless the rows are to wait for one.
    """
    status = None if flags.channels else await client.status()
    if status and shared.must_wait(flags, status):
        shared.announce_wait(status)
    if status and flags.wait_for_worker and not status.is_served:
        if not status.last_worker:
            return _UNKNOWN_MODEL_INFO
        info = msgspec.structs.asdict(status.last_worker)
    else:
        info = await client.info()
    if (task := flags.op or "generate") not in (tasks := info["tasks"]):
        cure = "leave out --op" if "generate" in tasks else f"pass --op {tasks[0]}"
        raise LlmbusError(f"{info['model']} cannot {task}; {cure}")
    return info
