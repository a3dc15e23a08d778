"""Converts between Python values and the wire, for the client's `parse` and `embed`.

A shape is what `parse` is asked for: a pydantic model, a dataclass, another type or a JSON Schema.
"""

import base64
import struct
from collections.abc import Mapping
from typing import Any

import msgspec

from llmbus.client.errors import ParseError
from llmbus.protocol import Reply, RequestError
from llmbus.protocol.schemas import closed


def schema_of(shape: Any) -> Mapping[str, Any]:
    """Returns the JSON Schema that constrains a reply to a shape."""
    if isinstance(shape, Mapping):
        return shape
    if hasattr(shape, "model_json_schema"):  # a pydantic model; llmbus does not import pydantic
        return closed(shape.model_json_schema())
    try:
        return closed(msgspec.json.schema(shape))
    except TypeError as error:
        problem = f"{shape!r} has no JSON Schema ({error}); wrap it in a pydantic model"
        raise RequestError("bad_request", problem) from None


def parse_reply(reply: Reply, shape: Any) -> Any:
    """Returns a reply's text as a value of a shape. Raises ParseError if it is not one."""
    if reply.finish_reason == "length":  # even if it parses: 12 may be the start of 125
        raise ParseError("the reply was cut short; raise max_new_tokens", reply)
    try:
        if hasattr(shape, "model_validate_json"):
            return shape.model_validate_json(reply.text)
        return msgspec.json.decode(reply.text, type=Any if isinstance(shape, Mapping) else shape)
    except (ValueError, msgspec.DecodeError) as error:
        problem = f"the reply does not fit: {' '.join(str(error).split())}"
        raise ParseError(problem, reply) from error


def as_floats(embedding: list[float] | str) -> list[float]:
    """Decodes an embedding that was sent as base64 of little-endian float32s."""
    if not isinstance(embedding, str):
        return embedding
    data = base64.b64decode(embedding)
    return list(struct.unpack(f"<{len(data) // 4}f", data))
