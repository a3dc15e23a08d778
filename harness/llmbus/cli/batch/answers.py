"""Makes a request of each row, and pairs the row with its reply."""

import json
import re
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from llmbus.cli.batch.rows import Row, Rows, plain_name
from llmbus.client import Client, Options, Reply, RequestError
from llmbus.protocol.replies import Failure
from llmbus.protocol.requests import RETRIEVAL_FIELDS

_TEXT_ALONE = "{text}"
_COLUMN = re.compile(r"\{\{|\}\}|\{\s*(\w[^{}\"':\n]*?)\s*\}")
# Not `id`, `metadata` or `timeout`: in people's data those mean other things.
_GENERATING = {*Options.__annotations__, "messages", "score"} - {"id", "metadata", "timeout"}
_ROW_FIELDS = {  # by op
    op: {plain_name(name): name for name in (*names, "priority", "truncate")}
    for op, names in ((None, _GENERATING), *RETRIEVAL_FIELDS.items())
}


@dataclass(frozen=True)
class Asking:
    """How a row becomes a request."""

    pattern: str | None = None
    op: str | None = None  # None generates
    query: str | None = None  # a pattern too, for reranking

    @property
    def columns(self) -> list[str]:
        patterns = (self.pattern or _TEXT_ALONE) + (self.query or "")
        return list(dict.fromkeys(filter(None, _COLUMN.findall(patterns))))


def request_of(row: Row, asking: Asking, rows: Rows) -> dict[str, Any]:
    if row.problem:
        raise RequestError("bad_request", row.problem)
    values = {plain_name(name): value for name, value in row.fields.items() if value is not None}
    fields: dict[str, Any] = {}
    if asking.pattern is None and rows.kind == "jsonl":  # the row is a request
        own = _ROW_FIELDS[asking.op]
        fields = {own[name]: values[name] for name in values.keys() & own.keys()}
        if fields.keys() & {"messages", "prompt", "history", "input", "documents"}:
            return fields | {"op": asking.op}
        fields.pop("text", None)

    def look_up(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        value = row.fields.get(found[1], values.get(plain_name(found[1])))
        if value is None:
            has = ", ".join(name for name in row.fields if plain_name(name) in values)[:200]
            problem = f"the row has no {found[1]}, only {has or 'empty values'}"
            raise RequestError("bad_request", f"{problem}; name its columns in --prompt")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    text = _COLUMN.sub(look_up, asking.pattern or _TEXT_ALONE)
    if not text.strip():
        raise RequestError("bad_request", "the row's text is empty")
    if asking.op == "rerank":
        query = {"query": _COLUMN.sub(look_up, asking.query)} if asking.query else {}
        return fields | query | {"op": asking.op, "documents": [text]}
    if asking.op:
        return fields | {"op": asking.op, "input": text}
    return fields | {"messages": [{"role": "user", "content": text}]}


def answer_rows(
    client: Client,
    rows: Rows,
    options: Options,
    *,
    asking: Asking,
    done: int,
    run: str | None,
    concurrency: int,
) -> Generator[tuple[Row, Reply]]:
    """Leaves out the first `done` rows. With a `run`, each request is named after its row."""
    sent: deque[tuple[Row, dict[str, Any] | RequestError]] = deque()

    def requests() -> Iterator[dict[str, Any]]:
        for number, row in islice(enumerate(rows), done, None):
            try:
                fields = request_of(row, asking, rows) | {"id": run and f"{run}-{number}"}
            except RequestError as error:
                sent.append((row, error))
                yield {}  # which `map` fails without sending, and so keeps the row's place
            else:
                sent.append((row, fields))
                yield fields

    with closing(client.map(requests(), concurrency=concurrency, **options)) as replies:
        for reply in replies:
            row, fields = sent.popleft()
            if isinstance(fields, RequestError):
                yield row, Reply(text="", error=Failure(fields.code, fields.message))
            else:
                yield row, _despite_overload(client, reply, {**options, **fields})


def _despite_overload(client: Client, reply: Reply, fields: dict[str, Any]) -> Reply:
    """A full queue is no fault of the row's."""
    name = fields["id"]
    for attempt in count(1):
        if not (reply.error and reply.error.code == "overloaded"):
            break
        time.sleep(min(2, 0.1 * (attempt - 1)))
        fields["id"] = name and f"{name}-{attempt}"  # the old id would only find the refusal again
        try:
            reply = client.ask(**fields)
        except RequestError as error:
            reply = Reply(text="", error=Failure(error.code, error.message))
    return reply
