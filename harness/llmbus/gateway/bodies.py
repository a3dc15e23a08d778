"""Parses and validates the JSON body of an HTTP request, for every API of the gateway."""

import json
import re
from typing import Any

from msgspec import Raw

from llmbus.gateway.errors import bad_request, unsupported
from llmbus.protocol.parsing import check_size
from llmbus.protocol.requests import MAX_CONTAINERS
from llmbus.protocol.values import check, shorten

Json = dict[str, Any]

# A chat holds its files as base64, which do not go into the worker's message.
MAX_CHAT_BYTES = 32 << 20
CHAT_PATHS = "/v1/chat/", "/v1/responses", "/v1/messages"

# These fields are accepted and ignored, since a model is free to pass them over.
_HINTS = (
    *("store", "service_tier", "verbosity", "prediction", "stream_options"),
    *("prompt_cache_retention", "prompt_cache_options"),
)
# So are those that only label a request, for accounts, logs or routing. Clients keep adding such.
_LABEL = re.compile(
    r"(\w+_)?metadata|(user|user_profile|workspace|session|request|trace)_id|tags"
    r"|user|safety_identifier|traceparent|diagnostics|billing_policy|storage_routing"
)


class Body:
    """A request's JSON object, from which a handler removes each field that it understands.

    `close` refuses any field that is left, so no option is ignored in silence. A null counts as
    absent.
    """

    def __init__(self, fields: object) -> None:
        if not isinstance(fields, dict):
            raise bad_request("the body must be a JSON object")
        self._fields = {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def read(cls, data: bytes) -> "Body":
        if len(data) > MAX_CONTAINERS:
            check_size([Raw(data)], "in its body")
        try:
            return cls(json.loads(data, strict=False))
        except (ValueError, RecursionError) as error:
            raise bad_request(f"the body is not JSON ({shorten(str(error), 120)})") from None

    def take(self, name: str, annotation: Any, default: Any = None) -> Any:
        """Removes a field and returns it, checked against the type, or else returns `default`."""
        if name not in self._fields:
            return default
        return checked(name, self._fields.pop(name), annotation)

    def require(self, name: str, annotation: Any) -> Any:
        value = self.take(name, annotation)
        if value is None or value == []:
            raise bad_request(f"{name} is required, and must not be empty", name)
        return value

    def take_unchecked(self, *names: str) -> Json:
        """Removes and returns fields that a worker takes as they are, and validates itself."""
        return {name: self._fields.pop(name) for name in names if name in self._fields}

    def close(self, *hints: str) -> str | None:
        """Returns the model's name, and refuses any field that is left but a hint or a label."""
        model: str | None = self.take("model", str)
        for name in map(shorten, sorted(self._fields.keys() - {*_HINTS, *hints})):
            if not _LABEL.fullmatch(name):
                raise unsupported(f"{name} is not supported; leave it out", name)
        return model


def checked(name: str, value: object, annotation: Any) -> Any:
    """Returns the value converted to the type, or raises a 400 that names the field."""
    try:
        return check(name, value, annotation)
    except (ValueError, RecursionError) as error:
        raise bad_request(str(error), name) from None


def without_none(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
