"""Judges what came of a row's request."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmbus.protocol import Reply, RequestError
from llmbus.protocol.replies import Failure


class Problem(NamedTuple):
    code: str
    message: str


@dataclass(frozen=True)
class RowResult:
    reply: Reply
    problem: Problem | None = None  # of a failed row, which may still have a text

    @classmethod
    def of(cls, error: RequestError) -> "RowResult":
        return cls.judged({}, Reply(text="", error=Failure(error.code, error.message)))

    @classmethod
    def judged(cls, fields: Mapping[str, Any], reply: Reply) -> "RowResult":
        return cls(reply, _problem(fields, reply))


def _problem(fields: Mapping[str, Any], reply: Reply) -> Problem | None:
    if reply.error:
        return Problem(reply.error.code, reply.error.message)
    for output in reply.outputs or [reply]:
        if output.finish_reason == "length" and not fields.get("ignore_eos"):
            return Problem("cut_off", "the reply was cut off; raise --max-new-tokens")
        if output.finish_reason == "stop" and not _is_whole(fields, output.text, output.stop_word):
            return Problem("invalid", "a stop word ended the reply before it was valid")
    return None


def _is_whole(fields: Mapping[str, Any], text: str, stop_word: str | None) -> bool:
    """Only a stop word can end a constrained reply early."""
    if stop_word is None:
        return True
    if fields.get("json_schema") is not None:
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return False
    return not (fields.get("regex") or fields.get("grammar"))
