"""Decodes the events that a client reads, and encodes its cancels.

links.py and forgetting.py use it.
"""

import msgspec

from llmbus.client.errors import BusError
from llmbus.protocol import Chunk, Reply

Event = Chunk | Reply


class _Kind(msgspec.Struct):
    """The one field that tells a chunk, which has it, from a final reply."""

    seq: int | None = None


def is_final(data: bytes) -> bool:
    """Returns whether an event is no chunk. Unreadable data counts as final: no worker wrote it."""
    try:
        return msgspec.json.decode(data, type=_Kind).seq is None
    except msgspec.DecodeError:
        return True


def decode(data: bytes) -> Event:
    try:
        if is_final(data):
            return msgspec.json.decode(data, type=Reply)
        return msgspec.json.decode(data, type=Chunk)
    except msgspec.DecodeError as error:
        raise BusError(f"a reply cannot be read ({error}); upgrade llmbus here") from None


def cancellation(request_id: str) -> bytes:
    return msgspec.json.encode({"op": "cancel", "id": request_id})
