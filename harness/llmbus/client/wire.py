"""The messages that a client reads and writes besides its requests."""

import msgspec

from llmbus.client.errors import BusError
from llmbus.protocol import Chunk, Reply

Event = Chunk | Reply


class _Kind(msgspec.Struct):
    seq: int | None = None


def is_final(data: bytes) -> bool:
    """What cannot be read counts as final, since no worker wrote it."""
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
