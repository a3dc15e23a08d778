"""Many workers' real transports on one event loop, each with a stand-in for its model."""

import asyncio
import json
from bisect import bisect_left
from contextlib import asynccontextmanager

from llmbus.concurrency import cancel_all
from llmbus.protocol import Reply
from llmbus.protocol.replies import Usage
from llmbus.redis.connections import connect
from llmbus.redis.keys import Keys
from llmbus.settings import Settings
from llmbus.transport.delivery import fill_from_request
from llmbus.transport.queue import QueueTransport


def shared_length(one, other):
    return bisect_left(range(len(one)), True, key=lambda at: one[: at + 1] != other[: at + 1])


class SimulatedWorker:
    """A character is a token. A reply takes `metadata` seconds, and names its worker as `model`."""

    def __init__(self, redis, queue, settings):
        self.texts = []
        about = {"identity": "model", "fingerprint": "same"}
        self.transport = QueueTransport(redis, Keys(queue), settings, self._serve, lambda: about)

    async def _serve(self, delivery):
        request = delivery.incoming.request
        turns = [
            request.system,
            request.prompt,
            request.text,
            *(each.content for each in request.messages or ()),
        ]
        prompt = (request.history or "") + "".join(f"<{turn}>" for turn in turns if turn)
        cached = max((shared_length(prompt, text) for text in self.texts), default=0)
        await asyncio.sleep(json.loads(bytes(request.metadata or b"0")))
        answer = f"An answer to {len(prompt)} characters."
        self.texts.append(f"{prompt}<{answer}>")
        reply = Reply(text=answer, finish_reason="stop", usage=Usage(len(prompt), 1, cached))
        reply.model, reply.history = self.transport.name, self.texts[-1]
        fill_from_request(delivery.incoming, reply)
        delivery.finish(reply)


@asynccontextmanager
async def fleet(url, queue, count, **settings):
    """Yields the workers once each has heard of the others. `tasks` are those of each one."""
    redis = connect(url)
    workers = [SimulatedWorker(redis, queue, Settings(**settings)) for _ in range(count)]
    try:
        for worker in workers:
            own = worker.transport
            work = own.run(), own.await_entries(), own.await_signals()
            worker.tasks = list(map(asyncio.create_task, work))
            await own.joined.wait()
        while count > 1 and not all(worker.transport._has_peers for worker in workers):
            await asyncio.sleep(0.01)
        yield workers
    finally:
        await cancel_all([task for worker in workers for task in getattr(worker, "tasks", ())])
        await redis.aclose()
