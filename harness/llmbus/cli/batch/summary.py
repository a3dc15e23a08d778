"""Counts a batch's outcomes and labels, for the report that it prints at the end."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from llmbus.cli.batch.output_formats import as_text

# One request may have this many choices, but rows with their own choices can add up to more.
_MOST_LABELS = 1024


class Summary:
    def __init__(self, choices: Iterable[str]) -> None:
        self.answered = self.failed = self.cancelled = self.cut = self.warned = 0
        # A choice that no row got is worth seeing too.
        self._labels = Counter(dict.fromkeys(choices, 0))

    def add(self, values: Mapping[str, Any]) -> None:
        self.cut += bool(values.get("truncated"))
        self.warned += bool(values.get("warnings"))
        if values["error"]:
            self.failed += 1
        elif values.get("finish_reason") == "cancelled":
            self.cancelled += 1
        else:
            self.answered += 1
            self._count_label(values)

    def _count_label(self, values: Mapping[str, Any]) -> None:
        reply = values.get("reply")
        is_chosen = values.get("probabilities") or reply in self._labels
        if label := as_text(values.get("label") or (reply if is_chosen else None)):
            has_room = label in self._labels or len(self._labels) < _MOST_LABELS
            self._labels[label if has_room else "(other labels)"] += 1

    def report(self, *, can_retry: bool) -> str:
        counts = f"{self.answered:,} rows answered, {self.failed:,} failed"
        if self.cancelled:
            counts += f", {self.cancelled:,} cancelled by another client"
        if self.cut:
            counts += f", {self.cut:,} cut to fit"
        if self.warned:
            counts += f", {self.warned:,} with warnings"
        if can_retry and (self.failed or self.cancelled):
            counts += "; --retry-failed asks again for the unanswered"
        width = len(f"{max(self._labels.values(), default=0):,}") + 2
        labels = (f"{count:>{width},}  {label}" for label, count in self._labels.most_common())
        return "\n".join([counts, *labels])
