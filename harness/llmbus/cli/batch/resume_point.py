"""OUT.resume, the note that says how much of an unfinished output is whole."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from llmbus.cli.batch.row_sender import new_run
from llmbus.protocol import LlmbusError

FORMAT = 2
_AHEAD_IN_FORMAT_1 = 512  # it did not say, and this was the default


class ResumePoint(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    digest: str  # of the input and the options
    run: str  # requests are named after it, so that a later start finds their replies
    rows: int = 0
    bytes: int = 0
    forgotten: int = 0  # Redis has no reply of the rows before this one
    ahead: int = 0  # at most so many rows beyond `rows` have been asked for
    # A table keeps the columns that it began with.
    reasoning: bool = False
    plugins: bool = False
    has_all_columns: bool = False  # those that its requests ask for
    has_remarks: bool = False  # `truncated`, `vector_space` and `warnings`

    @classmethod
    def new(cls, digest: str, info: Mapping[str, Any]) -> "ResumePoint":
        return cls(
            format=FORMAT,
            digest=digest,
            run=new_run(),
            reasoning=bool(info.get("reasoning_markers")),  # a model that embeds has neither
            plugins=bool(info.get("plugins")),
            has_all_columns=True,
            has_remarks=True,
        )


def read_note(note: Path, cure: str) -> ResumePoint:
    """A note of format 1 keeps that number, since its requests were named differently."""
    try:
        fields = msgspec.json.decode(note.read_bytes(), type=dict[str, Any])
        if (found := msgspec.convert(fields.setdefault("format", 1), int)) > FORMAT:
            raise LlmbusError(f"{note} is from a newer llmbus; upgrade this one, or {cure}")
        if found == 1:
            fields |= {"digest": fields.get("job"), "ahead": _AHEAD_IN_FORMAT_1}
        return msgspec.convert(fields, ResumePoint)
    except msgspec.DecodeError:
        raise LlmbusError(f"{note} is damaged; {cure}") from None


def write_note(note: Path, point: ResumePoint) -> None:
    """It is renamed into place, so that a kill leaves the old note or the new one."""
    draft = note.with_name(note.name + ".draft")
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(point))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(note)
