"""Each kind of record has a format number of its own, and one of a newer format is refused."""

import msgspec

from llmbus.gateway.errors import unsupported


class _Numbered(msgspec.Struct):
    format: int = 1


def is_newer(data: bytes, known: int) -> bool:
    """It reads only the number, since any other field may have changed its type."""
    return msgspec.json.decode(data, type=_Numbered).format > known


def check_format(data: bytes, known: int, noun: str) -> None:
    if is_newer(data, known):
        raise unsupported(f"a newer llmbus wrote this {noun}; ask a gateway of that release")
