"""Shows the scheduler's counts to Prometheus. They are read at a scrape, so a step pays nothing."""

from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from llmbus.engine.stats import EngineStats

_BATCH_SIZES = [1 << bits for bits in range(11)]


class EngineCollector(Collector):
    def __init__(self, stats: EngineStats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        steps = dict.copy(stats.batch_sizes)  # This is atomic, and the model thread is writing.
        buckets = [
            (str(float(most)), sum(count for size, count in steps.items() if size <= most))
            for most in _BATCH_SIZES
        ]
        buckets.append(("+Inf", sum(steps.values())))
        sequences = sum(size * count for size, count in steps.items())
        yield HistogramMetricFamily("llmbus_batch_size", "Sequences in a step", buckets, sequences)
        text = "The share of the KV cache that running requests hold"
        yield GaugeMetricFamily("llmbus_kv_cache_use_ratio", text, stats.cache_use())
        for name, text, count in (
            ("preemptions", "Sequences that gave up their KV cache for others", stats.preemptions),
            ("draft_tokens", "Tokens drafted", stats.drafted),
            ("accepted_draft_tokens", "Drafted tokens that were right", stats.accepted),
        ):
            yield CounterMetricFamily(f"llmbus_{name}", text, count)
