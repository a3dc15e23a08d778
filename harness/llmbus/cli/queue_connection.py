"""What the commands that change a queue share."""

import argparse
import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from llmbus.cli.arguments import from_environment
from llmbus.client.asynchronous import DEFAULT_URL
from llmbus.client.errors import bus_error
from llmbus.concurrency import cancel_all
from llmbus.redis.connections import REDIS_ERRORS, connect
from llmbus.redis.keys import Keys
from llmbus.settings import DEFAULT_QUEUE

T = TypeVar("T")


def on_queue(flags: argparse.Namespace, work: Callable[[Any, Keys], Coroutine[Any, Any, T]]) -> T:
    url = flags.redis_url or from_environment("REDIS_URL") or DEFAULT_URL
    keys = Keys(flags.queue or from_environment("QUEUE") or DEFAULT_QUEUE)

    async def run() -> T:
        redis = connect(url, from_environment("REDIS_PASSWORD"))
        task = asyncio.create_task(work(redis, keys))
        try:
            return await asyncio.shield(task)  # so that Ctrl-C lands here, and is not swallowed
        except BrokenPipeError:  # of the output; redis-py has an error of its own
            raise
        except REDIS_ERRORS as error:
            raise bus_error(url, error) from None
        finally:
            await cancel_all([task])
            await redis.aclose()

    return asyncio.run(run())
