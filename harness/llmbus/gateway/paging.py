"""Cuts a list into the pages of OpenAI's APIs, for files, batches and a response's items."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta

from llmbus.gateway.bodies import Json, checked
from llmbus.gateway.errors import bad_request

_Limit = Annotated[int, Meta(ge=1, le=10_000)]


def new_id(prefix: str) -> tuple[int, str]:
    """Returns the time in seconds, and an id that sorts behind earlier ones of the same second."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    return seconds, f"{prefix}{microseconds:05x}{secrets.token_hex(10)[1:]}"


def page_of(
    newest_first: Sequence[Json], query: Mapping[str, str], *, default_limit: int = 20
) -> Json:
    """Returns the page that the query's `order`, `after` and `limit` select."""
    records = newest_first[::-1] if query.get("order") == "asc" else newest_first
    limit = checked("limit", query.get("limit", default_limit), _Limit)
    names = [record["id"] for record in records]
    if (after := query.get("after")) and after not in names:
        raise bad_request("after names nothing that is listed; begin again without it", "after")
    first = names.index(after) + 1 if after else 0
    shown = names[first : first + limit]
    return {
        "object": "list",
        "data": records[first : first + limit],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": first + limit < len(names),
    }
