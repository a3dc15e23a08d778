"""Writes the Responses API's response object and its stream of events, from a worker's events."""

from collections import deque
from collections.abc import Iterable
from functools import cached_property

from llmbus.client import Reply, RequestError
from llmbus.client.links import Event
from llmbus.gateway.blocks import BlockBuilder, BlockChange, ContentBlock
from llmbus.gateway.bodies import Json
from llmbus.gateway.errors import ApiError, as_api_error
from llmbus.gateway.response_fields import (
    image_tokens_of,
    logprobs_of,
    notices_of,
    probabilities_of,
)
from llmbus.gateway.responses.client_tools import ClientTools
from llmbus.protocol.replies import Usage

PREFIX = "resp_"
_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_DELTA_NAMES = {"reasoning": "reasoning_text", "text": "output_text"}
# For each type of a call's item, these are the name of its deltas and the field that they fill.
_CALL_DELTAS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_STATUSES = {None: "failed", "length": "incomplete", "cancelled": "cancelled"}
_ERROR_CODES = {400: "invalid_prompt", 413: "invalid_prompt", 429: "rate_limit_exceeded"}


def response_id_in(item_id: str) -> str:
    """Returns the id of the response that an output item belongs to."""
    return PREFIX + item_id.partition("_")[2].rpartition("_")[0]


class ResponseWriter:
    """Converts the events of one response.

    Its output depends only on its input, so an event has the same number on every gateway.
    """

    def __init__(self, head: Json) -> None:
        self.has_begun = False
        self._head = head
        self._blocks = BlockBuilder(one_call=not head["parallel_tool_calls"])
        self._number = -1  # This is the sequence number of the last event.

    @property
    def has_ended(self) -> bool:
        return self._blocks.reply is not None

    def begin(self) -> list[Json]:
        """Returns the two events that open a stream, or none if they have been written."""
        if self.has_begun:
            return []
        self.has_begun, response = True, self.response()
        running = response | {"status": "in_progress"}
        return [
            self._event("created", response=response),
            self._event("in_progress", response=running),
        ]

    def read(self, event: Event) -> list[Json]:
        """Applies one of the worker's events, and returns the API's events for it."""
        events = self.begin()
        for change in self._blocks.read(event):
            events += self._events(change)
        if isinstance(event, Reply):
            status = self._status()
            # The API has no event for a cancelled response.
            name = "incomplete" if status == "cancelled" else status
            events.append(self._event(name, response=self.response()))
        return events

    def catch_up(self, events: Iterable[Event]) -> None:
        """Applies events without writing any, for a caller that only wants `response()`."""
        for event in events:
            deque(self._blocks.read(event), maxlen=0)

    def error(self, error: ApiError) -> Json:
        """Returns the event for a failure of the gateway itself.

        It takes no new sequence number, since another gateway would not replay it. The error is
        also nested under `error`, because that is the form on which clients raise.
        """
        about = {"code": error.code, "message": str(error), "param": error.param}
        return {"type": "error", "sequence_number": self._number, **about, **error.body}

    def response(self) -> Json:
        reply, status = self._blocks.reply, self._status()
        return self._head | {
            "status": status,
            "output": list(map(self._item, self._blocks.all)),
            "error": reply and _error(reply, has_output=bool(self._blocks.all)),
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "usage": reply and reply.usage and _usage(reply.usage),
            **notices_of([reply] if reply else [], self._head.get("warnings", ())),
            **(probabilities_of(reply) if reply else {}),
        }

    def _status(self) -> str:
        if reply := self._blocks.reply:
            return _STATUSES.get(reply.finish_reason, "completed")
        return "queued" if self._head["background"] and not self._blocks.all else "in_progress"

    def _event(self, name: str, /, **fields: object) -> Json:
        self._number += 1
        return {"type": f"response.{name}", "sequence_number": self._number, **fields}

    def _events(self, change: BlockChange) -> list[Json]:
        block = change.block
        inner = self._call_events if block.call else self._text_events
        if change.what == "grow":
            return inner(change)

        def item(name: str, **fields: object) -> Json:
            return self._event(name, output_index=block.index, item=self._item(block) | fields)

        if change.what == "open":
            empty: Json = {} if block.call else {"content": []}
            return [item("output_item.added", **empty), *inner(change)]
        return [*inner(change), item("output_item.done")]

    def _text_events(self, change: BlockChange) -> list[Json]:
        block = change.block
        place = {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}

        def scored(name: str, tokens: object, /, **fields: object) -> Json:
            more = {"logprobs": tokens} if block.kind == "text" else {}
            return self._event(f"{_DELTA_NAMES[block.kind]}.{name}", **place, **fields, **more)

        if change.what == "grow":
            return [scored("delta", logprobs_of(change.logprobs), delta=change.piece)]
        if change.what == "open":
            return [self._event("content_part.added", **place, part=_part(block))]
        done = scored("done", logprobs_of(block.logprobs), text=block.text)
        return [done, self._event("content_part.done", **place, part=_part(block))]

    def _call_events(self, change: BlockChange) -> list[Json]:
        """Returns the events inside a call's item. Its arguments come whole, in one change."""
        item = self._item(change.block)
        if change.what == "open" or item["type"] not in _CALL_DELTAS:
            return []
        name, field = _CALL_DELTAS[item["type"]]
        place = {"item_id": item["id"], "output_index": change.block.index}
        if change.what == "grow":
            return [self._event(f"{name}.delta", **place, delta=item[field])]
        return [self._event(f"{name}.done", **place, name=item["name"], **{field: item[field]})]

    @cached_property
    def _tools(self) -> ClientTools:
        return ClientTools.of_response(self._head)

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._head['id'].removeprefix(PREFIX)}_{block.index}"

    def _item(self, block: ContentBlock) -> Json:
        is_cut = self.has_ended and self._status() != "completed" and block is self._blocks.all[-1]
        status = "in_progress" if block.is_open else "incomplete" if is_cut else "completed"
        item = {"id": self._item_id(block), "status": status}
        if call := block.call:
            return item | self._tools.get(call.function.name).call_item(call.id, block.text)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = logprobs_of(block.logprobs)
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _error(reply: Reply, *, has_output: bool) -> Json | None:
    if not reply.error:
        return None
    status = as_api_error(RequestError(reply.error.code, "")).status
    # A reply that had begun was accepted, so neither its prompt nor a full queue is the cause.
    code = "server_error" if has_output else _ERROR_CODES.get(status, "server_error")
    return {"code": code, "message": reply.error.message}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": 0,
            **image_tokens_of([usage]),
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
