"""`reasoning_effort`, in the variables that one chat template reads."""

import re
from collections.abc import Callable
from typing import Any, get_args

from llmbus.protocol.requests import Effort

Variables = dict[str, Any]

_LEVELS: tuple[str, ...] = get_args(Effort)[1:]
_USUAL_LEVELS = ("low", "medium", "high")  # a template may pass these on without naming them
_LEVEL_VARIABLES = ("reasoning_effort", "thinking_effort")
# The values that turn thinking on, and off.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "disable_reasoning": (False, True),
    "thinking_budget": (-1, 0),
}


def switches(markup: str, *, on: bool) -> Variables:
    known = dict(_SWITCHES)
    if _quotes(markup, "enabled"):  # other templates have a thinking_mode with other values
        known["thinking_mode"] = ("enabled", "disabled")
    return {name: values[not on] for name, values in known.items() if name in markup}


def effort_variables(markup: str, works: Callable[[Variables], bool]) -> dict[str, Variables]:
    """For each effort, the nearest level that `works` with the template."""
    names = [name for name in _LEVEL_VARIABLES if name in markup]
    on, off = switches(markup, on=True), switches(markup, on=False)
    levels = [
        level
        for level in _LEVELS
        if (level in _USUAL_LEVELS or _quotes(markup, level))
        and works(on | dict.fromkeys(names, level))
    ]
    if not levels:
        return dict.fromkeys(_LEVELS, on) | {"none": off}

    def nearest(effort: str) -> str:
        return min(levels[::-1], key=lambda it: abs(_LEVELS.index(it) - _LEVELS.index(effort)))

    nothing = next((word for word in ("none", "no_think") if _quotes(markup, word)), levels[0])
    lowest = off | dict.fromkeys(names, nothing)
    found = {effort: on | dict.fromkeys(names, nearest(effort)) for effort in _LEVELS}
    return found | {"none": lowest if works(lowest) else off}


def _quotes(markup: str, word: str) -> bool:
    return bool(re.search(rf"[\"']{word}[\"']", markup))
