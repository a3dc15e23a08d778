"""Finds which queues a batch needs. Only a gateway that has them all works on that batch."""

from llmbus.client import NoWorkerError
from llmbus.client.batch.rows import TextRows
from llmbus.gateway.batches.store import BatchRecord
from llmbus.gateway.errors import ApiError
from llmbus.gateway.models import ModelRegistry

_MOST_NAMES = 256


class MissingQueueError(Exception):
    """This gateway does not have a queue that the batch has been using."""


def model_names(rows: TextRows) -> set[str | None]:
    """Returns the model names in the input, and stops reading once there are too many."""
    names: set[str | None] = set()
    for row in rows:
        if isinstance(body := row.fields.get("body"), dict):
            names.add(name if isinstance(name := body.get("model"), str) else None)
        if len(names) > _MOST_NAMES:
            break
    return names


async def needed_queues(
    batch: BatchRecord, models: ModelRegistry, names: set[str | None]
) -> list[str] | None:
    """Returns the queues that serve these model names, in the order of `models`.

    If any name cannot be resolved for certain, the batch keeps all the queues that it had.
    """
    task = "embed" if batch.endpoint == "/v1/embeddings" else "generate"
    used: set[str] = set()
    is_sure, unknown = 0 < len(names) <= _MOST_NAMES, 0
    for name in names:
        try:
            model = await models.find(name, task)
        except (ApiError, NoWorkerError) as error:
            is_sure, unknown = False, unknown + isinstance(error, ApiError)
        else:
            used.add(model.queue)
            is_sure &= task in model.tasks
    # A batch of format 1 names no queues, but its results show that another gateway knew a model.
    if batch.output.lines and unknown == len(names):
        raise MissingQueueError
    return [queue for queue in models.clients if queue in used] if is_sure else batch.queues
