"""Writes a stored response's conversation as the API's items, for `input_items`.

A record holds only chat messages, so neighbouring messages of one role come back as one item.
"""

import json
from collections.abc import Iterator
from dataclasses import replace

from llmbus.gateway.bodies import Json
from llmbus.gateway.content import as_parts
from llmbus.gateway.responses.client_tools import ClientTools
from llmbus.gateway.responses.store import ResponseRecord
from llmbus.gateway.responses.writer import PREFIX


def input_items(record: ResponseRecord) -> list[Json]:
    """Returns all that the model was given except the instructions, the oldest first."""
    stem = record.head["id"].removeprefix(PREFIX)
    return [
        {"id": f"item_{stem}_{number}", "status": "completed", **item}
        for number, item in enumerate(_items(record))
    ]


def _items(record: ResponseRecord) -> Iterator[Json]:
    tools, custom_calls = ClientTools.of_response(record.head), set()
    for message in record.conversation:
        role, content = message["role"], message["content"]
        if thought := message.get("reasoning_content"):
            parts = [{"type": "reasoning_text", "text": thought}]
            yield {"type": "reasoning", "summary": [], "content": parts}
        if role == "tool":
            is_custom = message["tool_call_id"] in custom_calls
            kind = "custom_tool_call_output" if is_custom else "function_call_output"
            output = content if isinstance(content, str) else [_part(p, role) for p in content]
            yield {"type": kind, "call_id": message["tool_call_id"], "output": output}
        elif content or role != "assistant":
            parts = [_part(part, role) for part in as_parts(content)]
            yield {"type": "message", "role": role, "content": parts}
        for call in message.get("tool_calls", ()):
            tool, arguments = tools.get(call["function"]["name"]), call["function"]["arguments"]
            if isinstance(arguments, str):  # Only a function's call has a string here.
                tool = replace(tool, kind="function")
            else:
                arguments = json.dumps(arguments or {}, ensure_ascii=False)
            if tool.kind == "custom":
                custom_calls.add(call["id"])
            yield tool.call_item(call["id"], arguments)


def _part(part: Json, role: str) -> Json:
    """Returns a part in the API's form. A file is its `blob:` name, which can be sent back."""
    if image := part.get("image_url"):
        return {"type": "input_image", "image_url": image["url"], "detail": "auto"}
    if file := part.get("file"):
        return {"type": "input_file", **file}
    if role == "assistant":
        return {"type": "output_text", "text": part["text"], "annotations": []}
    return {"type": "input_text", "text": part["text"]}
