"""What the scheduler counts, for the worker's metrics."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable


@dataclass
class EngineStats:
    """Only the model thread writes these, and a scrape reads them from the event loop."""

    cache_use: Callable[[], float] = float  # the share of the KV cache that running sequences hold
    batch_sizes: Counter[int] = field(default_factory=Counter)  # steps, by their sequences
    preemptions: int = 0
    drafted: int = 0
    accepted: int = 0


@runtime_checkable
class KeepsStats(Protocol):
    """A back end that runs on llmbus's scheduler. vLLM has its own."""

    stats: EngineStats
