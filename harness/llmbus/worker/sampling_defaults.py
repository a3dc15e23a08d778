"""The sampling of a request that says nothing: by the flags, or as the checkpoint suggests."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from llmbus.protocol.requests import Probability, RepetitionPenalty, Temperature, TopK
from llmbus.protocol.values import check
from llmbus.settings import TextSettings

log = logging.getLogger(__name__)

# Each with its type, and the value that turns it off.
_FIELDS: dict[str, tuple[Any, float]] = {
    "temperature": (Temperature, 1.0),
    "top_k": (TopK, 0),
    "top_p": (Probability, 1.0),
    "min_p": (Probability, 0.0),
    "repetition_penalty": (RepetitionPenalty, 1.0),
}


def sampling_defaults(
    settings: TextSettings, generation_config: Callable[[], Mapping[str, Any]], *, thinks: bool
) -> dict[str, Any]:
    flags = {name: getattr(settings, name, off) for name, (_, off) in _FIELDS.items()}
    mode = settings.generation_config
    # A thinking model goes round in circles when it is nearly greedy, as the flags' defaults are.
    wanted = mode == "model" or (mode == "auto" and thinks)
    suggested = _suggested(generation_config()) if wanted else {}
    defaults = flags | {k: v for k, v in suggested.items() if k not in settings.given}
    source = "the checkpoint" if suggested else "the flags"
    source += " (the checkpoint suggests none)" if wanted and not suggested else ""
    values = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
    log.info("sampling defaults from %s: %s", source, values)
    return defaults


def _suggested(config: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, (annotation, _) in _FIELDS.items():
        with contextlib.suppress(ValueError):  # absent, or out of range
            found[name] = check(name, config.get(name), annotation)
    if config.get("do_sample") is False:
        found["temperature"] = 0.0
    if not (found or config.get("do_sample")):
        return {}
    return {name: off for name, (_, off) in _FIELDS.items()} | found
