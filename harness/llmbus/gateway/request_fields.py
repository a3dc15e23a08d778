"""Translates the parts of a request that several HTTP APIs share to a worker's fields.

Those are sampling options and output schemas. `content.py` has the messages.
"""

import hashlib
from typing import Any

from llmbus.gateway.bodies import Body, Json, without_none
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.protocol.requests import MAX_ID_LENGTH
from llmbus.protocol.values import shorten

# A worker takes these fields under the same name. OpenAI's come first, and then llmbus's own, which
# clients send as `extra_body`.
_PASSED_THROUGH = (
    *(
        "temperature",
        "top_p",
        "presence_penalty",
        "frequency_penalty",
        "seed",
        "stop",
        "logit_bias",
    ),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "num_beams", "length_penalty"),
    *("regex", "choices", "grammar", "priority", "truncate", "skip_special_tokens"),
)
_REASONING_FIELDS = "reasoning_effort", "reasoning_budget", "chat_template_kwargs"
_VLLM_CONSTRAINTS = {
    "json": "json_schema",
    "choice": "choices",
    "regex": "regex",
    "grammar": "grammar",
}


def common_fields(body: Body, own: Json, *, chat: bool = True) -> Json:
    """Returns a worker's request: the fields that every API shares, and those set in `own`.

    It takes the pass-through fields and vLLM's constraints out of `body`. The fields about
    reasoning are only accepted for a `chat`.
    """
    found = body.take_unchecked(
        *_PASSED_THROUGH, *(_REASONING_FIELDS if chat else ())
    ) | cache_salt(body)
    structured = body.take("structured_outputs", Json, {})
    if structured.pop("json_object", None):
        structured.setdefault("json", {"type": "object"})
    for theirs, ours in _VLLM_CONSTRAINTS.items():
        value = body.take(f"guided_{theirs}", Any, structured.pop(theirs, None))
        if theirs == "json" and isinstance(value, str):
            value = Body.read(b'{"schema": %b}' % value.encode(errors="replace")).take(
                "schema", Json
            )
        found |= without_none({ours: value})
    for name in (name for name, value in structured.items() if value):
        raise unsupported(f"structured_outputs.{shorten(name)} is not supported; leave it out")
    return found | without_none(own)


def cache_salt(body: Body) -> Json:
    """Returns the prefix cache's salt: `cache_salt`, or else OpenAI's `prompt_cache_key`."""
    key = body.take("prompt_cache_key", str, "")
    salt = body.take("cache_salt", str) or key
    if len(salt) > MAX_ID_LENGTH:  # A worker would refuse so long a salt.
        salt = hashlib.sha256(salt.encode(errors="backslashreplace")).hexdigest()
    return {"cache_salt": salt} if salt else {}


def schema_of(name: str, format: Json | None) -> Json | None:
    """Returns the JSON schema in a `response_format`, `text.format` or `output_config.format`."""
    match format or {"type": "text"}:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise bad_request(
        f"the type of {name} must be text, json_object, or json_schema with a schema", name
    )
