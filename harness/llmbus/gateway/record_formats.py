"""Checks the format number of a stored file, batch or response.

Each kind of record has a number of its own. A gateway refuses a record that a newer release wrote.
"""

import msgspec

from llmbus.gateway.errors import unsupported


class _FormatNumber(msgspec.Struct):
    format: int = 1


def is_newer(data: bytes, known: int) -> bool:
    """Returns whether the record's format is above `known`.

    It decodes only the number, since any other field may have changed its type.
    """
    return msgspec.json.decode(data, type=_FormatNumber).format > known


def check_format(data: bytes, known: int, noun: str) -> None:
    if is_newer(data, known):
        raise unsupported(f"a newer llmbus wrote this {noun}; ask a gateway of that release")
