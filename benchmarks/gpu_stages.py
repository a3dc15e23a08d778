"""Runs a benchmark's stages in turn, within one time limit, whichever of them fail."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llmbus.protocol.values import shorten

DONE = "done"
# Shares are guesses, and a stage that is cut short has spent its time for nothing. So in its
# limit, a stage's share counts this many times against those of the later ones.
_LEEWAY = 3


@dataclass(frozen=True)
class Stage:
    name: str
    share: float  # its part of the time, in any unit
    # It is told when its own share ends, by `time.monotonic`, so that it can leave out repeats.
    work: Callable[[float], Awaitable[None]]
    needs: "Stage | None" = None


async def run_stages(
    stages: Sequence[Stage], seconds: float, outcomes: dict[str, Any], save: Callable[[], None]
) -> None:
    """Divides the time that is left anew before each stage, so every stage gets some."""
    end = time.monotonic() + seconds
    outcomes |= {stage.name: {"outcome": "not reached"} for stage in stages}
    save()
    for index, stage in enumerate(stages):
        began, later = time.monotonic(), sum(each.share for each in stages[index + 1 :])
        own, limit = (
            (end - began) * share / (share + later)
            for share in (stage.share, _LEEWAY * stage.share)
        )
        print(f"{stage.name}: up to {limit:.0f} s", file=sys.stderr, flush=True)
        if stage.needs and outcomes[stage.needs.name]["outcome"] != DONE:
            outcome = f"not run without {stage.needs.name}"
        else:
            outcome = await _outcome_of(stage.work(began + own), limit)
        outcomes[stage.name] = {"outcome": outcome, "seconds": round(time.monotonic() - began, 1)}
        print(f"{stage.name}: {outcome}", file=sys.stderr, flush=True)
        save()


async def _outcome_of(work: Awaitable[None], seconds: float) -> str:
    try:
        async with asyncio.timeout(seconds) as limit:
            await work
    except Exception as error:
        cause = shorten(" ".join(str(error).split()), 200) or type(error).__name__
        return "ran out of time" if limit.expired() else f"failed: {cause}"
    return DONE
