"""Connects a command straight to a queue's keys, without a `Client`."""

import argparse
import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from llmbus.client.address import default_url
from llmbus.client.errors import bus_error
from llmbus.concurrency import cancel_all
from llmbus.redis.connections import REDIS_ERRORS, connect
from llmbus.redis.keys import Keys
from llmbus.settings import DEFAULT_QUEUE, from_environment

T = TypeVar("T")


def run_on_queue(
    flags: argparse.Namespace, work: Callable[[Any, Keys], Coroutine[Any, Any, T]]
) -> T:
    """Runs `work(redis, keys)` on the queue that the flags name, and returns its result."""
    url = flags.redis_url or default_url()
    keys = Keys(flags.queue or from_environment("QUEUE") or DEFAULT_QUEUE)

    async def run() -> T:
        redis = connect(url, from_environment("REDIS_PASSWORD"))
        task = asyncio.create_task(work(redis, keys))
        try:
            # The shield makes Ctrl-C land here, where redis-py cannot swallow it.
            return await asyncio.shield(task)
        except BrokenPipeError:  # This is the output's pipe: redis-py has an error of its own.
            raise
        except REDIS_ERRORS as error:
            raise bus_error(url, error) from None
        finally:
            await cancel_all([task])
            await redis.aclose()

    return asyncio.run(run())
