"""`llmbus serve`: runs a worker until it is told to stop."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence

import uvloop

from llmbus.backends.choose import load_model
from llmbus.backends.interface import AnyModel
from llmbus.cli.worker_flags import parse_settings
from llmbus.protocol import LlmbusError
from llmbus.settings import Settings
from llmbus.worker.logs import configure_logging
from llmbus.worker.service import Worker

log = logging.getLogger("llmbus")

# After a failure, the process ends within this time, whatever is still under way.
_EXIT_DEADLINE_SECONDS = 15


def main(
    arguments: Sequence[str],
    *,
    as_original: bool = False,
    load: Callable[[Settings], AnyModel] = load_model,
) -> int:
    """Runs a worker and returns the exit status. Tests pass a `load` of their own."""
    settings = parse_settings(arguments, as_original=as_original)
    configure_logging(settings)
    status = 0
    try:
        uvloop.run(_serve(settings, load))
    except LlmbusError as error:
        log.error("%s", error)
        status = 1
    except Exception:
        log.exception("the worker failed")
        status = 1
    # A thread that is still loading, or hung, inside torch would block or crash a tidy exit.
    if any(thread.name in ("model", "slow work") for thread in threading.enumerate()):
        sys.stderr.flush()
        os._exit(status)
    return status


async def _serve(settings: Settings, load: Callable[[Settings], AnyModel]) -> None:
    def load_and_freeze(settings: Settings) -> AnyModel:
        model = load(settings)
        # A later garbage collection would visit all that loading has imported, and pause every
        # stream.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)  # By default, every step of a large batch would cause several.
        return model

    def give_up() -> None:
        log.error("%s", worker.failure.exception())
        os._exit(1)

    worker = Worker(settings, load_and_freeze)
    last_resort = threading.Timer(_EXIT_DEADLINE_SECONDS, give_up)
    last_resort.daemon = True
    worker.failure.add_done_callback(lambda _: last_resort.start())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, worker.stop)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, worker.retire)
    await worker.run()
