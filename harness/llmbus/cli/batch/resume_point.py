"""Reads and writes OUT.resume, the file that says how much of an unfinished output is whole."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from llmbus.cli.batch.row_sender import new_run
from llmbus.protocol import LlmbusError

FORMAT = 2
_AHEAD_IN_FORMAT_1 = 512  # Format 1 did not record `ahead`, and this was its default.


class ResumePoint(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a resume file. Earlier releases wrote it too, so fields keep their names."""

    format: int
    digest: str  # This is the hash of the input and the options.
    run: str  # Requests are named after this, so that a later start finds their replies.
    rows: int = 0
    bytes: int = 0
    forgotten: int = 0  # Redis has no reply of the rows before this one.
    ahead: int = 0  # At most this many rows beyond `rows` have been sent.
    # A table keeps the columns that it began with.
    reasoning: bool = False
    plugins: bool = False
    has_all_columns: bool = False  # It has the columns that its requests need.
    has_remarks: bool = False  # It has `truncated`, `vector_space` and `warnings`.

    @classmethod
    def new(cls, digest: str, info: Mapping[str, Any]) -> "ResumePoint":
        return cls(
            format=FORMAT,
            digest=digest,
            run=new_run(),
            # An embedding model's `info` has neither of these.
            reasoning=bool(info.get("reasoning_markers")),
            plugins=bool(info.get("plugins")),
            has_all_columns=True,
            has_remarks=True,
        )


def read_resume_file(resume_file: Path, cure: str) -> ResumePoint:
    """Reads a resume point. `cure` is the advice for an error's message.

    A point of format 1 keeps that number, since its requests were named differently.
    """
    try:
        fields = msgspec.json.decode(resume_file.read_bytes(), type=dict[str, Any])
        if (found := msgspec.convert(fields.setdefault("format", 1), int)) > FORMAT:
            raise LlmbusError(f"{resume_file} is from a newer llmbus; upgrade this one, or {cure}")
        if found == 1:
            fields |= {"digest": fields.get("job"), "ahead": _AHEAD_IN_FORMAT_1}
        return msgspec.convert(fields, ResumePoint)
    except msgspec.DecodeError:
        raise LlmbusError(f"{resume_file} is damaged; {cure}") from None


def write_resume_file(resume_file: Path, point: ResumePoint) -> None:
    """Writes a draft and renames it into place, so that a kill leaves the old file or the new."""
    draft = resume_file.with_name(resume_file.name + ".draft")
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(point))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(resume_file)
