"""Which queues a batch needs. Only a gateway that has them all works on it."""

from llmbus.client import NoWorkerError
from llmbus.client.batch.rows import TextRows
from llmbus.gateway.batches.store import BatchRecord
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import Models

_MOST_NAMES = 256


class LacksQueue(Exception):
    """This gateway does not have a queue that the batch has been using."""


def model_names(rows: TextRows) -> set[str | None]:
    """Beyond a limit, it stops reading."""
    names: set[str | None] = set()
    for row in rows:
        if isinstance(body := row.fields.get("body"), dict):
            names.add(name if isinstance(name := body.get("model"), str) else None)
        if len(names) > _MOST_NAMES:
            break
    return names


async def needed_queues(
    batch: BatchRecord, models: Models, names: set[str | None]
) -> list[str] | None:
    """In the order of `models`. While a name has no queue, the batch keeps all that it had."""
    task = "embed" if batch.endpoint == "/v1/embeddings" else "generate"
    used: set[str] = set()
    is_sure, unknown = 0 < len(names) <= _MOST_NAMES, 0
    for name in names:
        try:
            route = await models.find(name, task)
        except (ApiError, NoWorkerError) as error:
            is_sure, unknown = False, unknown + isinstance(error, ApiError)
        else:
            used.add(route.queue)
            is_sure &= task in route.tasks
    # A batch of format 1 names no queues, but its results show that another gateway knew a model.
    if batch.output.lines and unknown == len(names):
        raise LacksQueue
    return [queue for queue in models.clients if queue in used] if is_sure else batch.queues
