"""Plans a reply as the release that began it did, so that its journal can be replayed.

Journals of formats 1 and 2 have no digest of their prompt. So the prompt is made again by the
rules that held then, and with the tokenizer that was used then.
"""

import json

import msgspec

from llmbus.protocol import Request
from llmbus.worker.generate.sampling_defaults import SamplingDefaults


def as_then_understood(request: Request, defaults: SamplingDefaults) -> Request:
    """The request that asks today for what this one meant then."""
    then = msgspec.structs.replace(request)
    if request.truncation in (None, "auto"):  # a conversation lost its oldest turns unasked
        then.truncate = "oldest" if request.prompt is None else "error"
    if request.history:  # system text was written on the first turn only
        then.system = request.system if (request.system or "") in request.history else None
    if request.choices:  # a choice was written token by token
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in request.choices)
        then.choices, then.grammar = None, f"start: CHOICE\nCHOICE: {options}"
    # The default filters applied at any temperature.
    then.top_k = int(defaults.usual["top_k"]) if request.top_k is None else request.top_k
    then.top_p = defaults.usual["top_p"] if request.top_p is None else request.top_p
    return then
