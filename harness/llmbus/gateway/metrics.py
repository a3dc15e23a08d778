"""`/metrics`: each queue's backlog for Prometheus. It comes from Redis, so it needs no worker."""

import asyncio
import logging
from collections.abc import Mapping

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest
from starlette.responses import Response

from llmbus.client import AsyncClient, BusError

log = logging.getLogger(__name__)

_READ_SECONDS = 5  # Prometheus gives up on a scrape after 10 s, and would then lose `up` as well.
_MEANINGS = {
    "up": "Whether the queue could be read",
    "workers": "Live workers",
    "waiting": "Requests that no live worker has in hand",
    "running": "Requests that workers have in hand",
    "oldest_waiting_seconds": "Since the oldest waiting request was submitted",
    "dead_letters": "Requests in the dead-letter stream",
}


async def metrics_page(clients: Mapping[str, AsyncClient]) -> Response:
    clients = dict(clients)  # A queue may be found while these are read.
    registry = CollectorRegistry()
    gauges = {
        name: Gauge(f"llmbus_queue_{name}", meaning, ["queue"], registry=registry)
        for name, meaning in _MEANINGS.items()
    }
    readings = await asyncio.gather(*map(_read, clients.values()))
    for queue, reading in zip(clients, readings, strict=True):
        for name, value in reading.items():
            gauges[name].labels(queue).set(value)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


async def _read(client: AsyncClient) -> dict[str, float]:
    try:
        async with asyncio.timeout(_READ_SECONDS):
            status = await client.status()
            oldest = await client.oldest_waiting() if status.waiting else 0
    except (BusError, TimeoutError) as error:
        log.warning("%s", str(error) or f"Redis gave no metrics within {_READ_SECONDS} s")
        return {"up": 0}
    return {
        "up": 1,
        "workers": len(status.workers),
        "waiting": status.waiting,
        "running": status.running,
        "oldest_waiting_seconds": oldest,
        "dead_letters": status.dead,
    }
