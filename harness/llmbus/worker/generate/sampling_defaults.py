"""The sampling parameters that `plan.py` uses where a request gives none.

They come from the worker's flags, or from the checkpoint's generation config.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from llmbus.protocol import Request
from llmbus.protocol.requests import Probability, RepetitionPenalty, Temperature, TopK
from llmbus.protocol.values import check
from llmbus.settings import TextSettings

log = logging.getLogger(__name__)

# Each field has its type here, and the value that turns it off.
_FIELDS: dict[str, tuple[Any, float]] = {
    "temperature": (Temperature, 1.0),
    "top_k": (TopK, 0),
    "top_p": (Probability, 1.0),
    "min_p": (Probability, 0.0),
    "repetition_penalty": (RepetitionPenalty, 1.0),
}
_FILTERS = ("top_k", "top_p")
# A thinking model goes round in circles when it is nearly greedy, as the flags' defaults are.
_FOR_THINKING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


class SamplingDefaults:
    """A request's field wins over a flag that was given, and such a flag over the checkpoint."""

    def __init__(
        self,
        settings: TextSettings,
        generation_config: Callable[[], Mapping[str, Any]],
        *,
        thinks: bool,
    ) -> None:
        mode = settings.generation_config
        wanted = mode == "model" or (mode == "auto" and thinks)
        suggested = _suggested(generation_config()) if wanted else {}
        ours = {name: getattr(settings, name, off) for name, (_, off) in _FIELDS.items()}
        chosen = suggested | {name: ours[name] for name in settings.given & ours.keys()}
        source = "the checkpoint" if suggested else "the flags"
        if wanted and not suggested:
            ours |= _FOR_THINKING if thinks else {}
            source = f"{'llmbus' if thinks else source} (the checkpoint suggests none)"
        # Our default top_k and top_p suit our default temperature. With any other temperature they
        # would undo what it asks for, so there they are off.
        unfiltered = {} if settings.as_original else {name: _FIELDS[name][1] for name in _FILTERS}
        self._beside_a_temperature = ours | unfiltered | chosen
        self.usual = self._beside_a_temperature if "temperature" in chosen else ours | chosen
        values = ", ".join(f"{name} {value:g}" for name, value in self.usual.items())
        log.info("sampling defaults from %s: %s", source, values)

    def fill_in(self, request: Request) -> dict[str, Any]:
        """Returns the request's sampling fields, with a default for each that it leaves out."""
        defaults = self.usual if request.temperature is None else self._beside_a_temperature
        own = {name: getattr(request, name) for name in _FIELDS}
        return defaults | {name: value for name, value in own.items() if value is not None}


def _suggested(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sampling that a generation config suggests, or nothing if it suggests none."""
    found = {}
    for name, (annotation, _) in _FIELDS.items():
        with contextlib.suppress(ValueError):  # The value is absent, or out of range.
            found[name] = check(name, config.get(name), annotation)
    if config.get("do_sample") is False:
        found["temperature"] = 0.0
    if not (found or config.get("do_sample")):
        return {}
    return {name: off for name, (_, off) in _FIELDS.items()} | found
