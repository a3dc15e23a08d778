"""The columns of a table of results, and a row's value in each."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from llmbus.cli.batch.row_results import RowResult
from llmbus.client.batch.rows import Row

_BASIC = {  # by op
    None: ("reply", "finish_reason", "error"),
    "embed": ("embedding", "truncated", "error"),
    "rerank": ("score", "truncated", "error"),
    "classify": ("label", "probability", "labels", "truncated", "error"),
}
# Any reply may have these. They come last, since they are mostly empty.
_REMARKS = {None: ("truncated", "warnings"), "embed": ("vector_space", "warnings")}
_OF_FIELDS = {
    "choices": ("probability", "probabilities"),
    "score": ("scores",),
    "echo": ("scores",),
    "logprobs": ("logprobs",),
    "n": ("outputs",),
    "num_beams": ("outputs",),
    "tools": ("tool_calls",),
}
_OF_THE_SCHEMA = "."  # begins the name of a field of the reply's JSON


def columns_for(fields: Mapping[str, Any]) -> list[str]:
    """What a table needs beyond its basic columns, so that no result of this request is lost."""
    asked = [name for name in _OF_FIELDS if fields.get(name) is not None]
    schema = fields.get("json_schema")
    with suppress(LookupError, TypeError, AttributeError):
        schema = schema["$defs"][schema["$ref"].removeprefix("#/$defs/")]  # type: ignore[index]
    members = schema.get("properties") if isinstance(schema, dict) else None
    names = [_OF_THE_SCHEMA + name for name in members] if isinstance(members, dict) else []
    return names + [column for name in asked for column in _OF_FIELDS[name]]


class Columns:
    """The line, the input's columns, the basic ones of the op, `more`, and the remarks."""

    def __init__(
        self,
        inputs: Sequence[str],
        op: str | None,
        more: Sequence[str],
        *,
        reasoning: bool,
        remarks: bool,
    ) -> None:
        basic = [*_BASIC[op], *["reasoning"] * reasoning]
        more = [*more, *(_REMARKS.get(op, ["warnings"]) if remarks else ())]
        self._inputs = inputs
        self._own = [*basic, *more]
        taken = {"line", *basic, *inputs}
        given = [_free(n, "input_", taken) if n in ("line", *basic) else n for n in inputs]
        later = [_free(name.removeprefix(_OF_THE_SCHEMA), "reply_", taken) for name in more]
        self.names = ["line", *given, *basic, *later]

    def given(self, row: Row) -> list[Any]:
        return [row.line, *map(row.fields.get, self._inputs)]

    def own(self, result: RowResult) -> dict[str, Any]:
        values = values_of(result)
        return {name: values.get(name) for name in self._own}

    def own_among(self, cells: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._own, cells[1 + len(self._inputs) :], strict=True))


def _free(name: str, prefix: str, taken: set[str]) -> str:
    while name in taken:
        name = prefix + name
    taken.add(name)
    return name


def values_of(result: RowResult) -> dict[str, Any]:
    """By column. Where a row has several texts, so has each of its results."""
    reply, members = result.reply, {}
    with suppress(ValueError, RecursionError, AttributeError):
        members = {_OF_THE_SCHEMA + name: value for name, value in json.loads(reply.text).items()}
    labels, weighed = reply.labels or [], reply.probabilities
    return {
        **msgspec.structs.asdict(reply),
        **members,
        "reply": reply.text,
        "error": result.problem and result.problem.message,
        "warnings": "\n".join(reply.warnings or ()) or None,
        "embedding": _each(reply.embeddings or []),
        "score": _each([r.score for r in sorted(reply.ranking or [], key=lambda r: r.index)]),
        "label": _each([found[0].label for found in labels]),
        "labels": _each([{one.label: one.score for one in found} for found in labels]),
        "probability": weighed.get(reply.text) if weighed else _each([f[0].score for f in labels]),
    }


def _each(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values or None
