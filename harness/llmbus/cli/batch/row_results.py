"""Decides whether a row has failed. A reply that was cut off or is invalid counts as a failure."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmbus.protocol import Reply, RequestError
from llmbus.protocol.replies import Failure


class RowProblem(NamedTuple):
    code: str
    message: str


@dataclass(frozen=True)
class RowResult:
    reply: Reply
    # This is set if the row failed, although it may still have a text.
    problem: RowProblem | None = None

    @classmethod
    def from_error(cls, error: RequestError) -> "RowResult":
        return cls.from_reply({}, Reply(text="", error=Failure(error.code, error.message)))

    @classmethod
    def from_reply(cls, fields: Mapping[str, Any], reply: Reply) -> "RowResult":
        return cls(reply, _problem(fields, reply))


def _problem(fields: Mapping[str, Any], reply: Reply) -> RowProblem | None:
    if reply.error:
        return RowProblem(reply.error.code, reply.error.message)
    for output in reply.outputs or [reply]:
        if output.finish_reason == "length" and not fields.get("ignore_eos"):
            return RowProblem("cut_off", "the reply was cut off; raise --max-new-tokens")
        if output.finish_reason == "stop" and not _is_whole(fields, output.text, output.stop_word):
            return RowProblem("invalid", "a stop word ended the reply before it was valid")
    return None


def _is_whole(fields: Mapping[str, Any], text: str, stop_word: str | None) -> bool:
    """Returns False if a stop word ended a constrained reply before it was valid.

    Nothing else can end such a reply early with the reason `stop`.
    """
    if stop_word is None:
        return True
    if fields.get("json_schema") is not None:
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return False
    return not (fields.get("regex") or fields.get("grammar"))
