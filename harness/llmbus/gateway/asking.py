"""The parts of a worker's request that several APIs have, each in its own words."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from llmbus.gateway.bodies import Body, Json, checked, present
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.protocol.values import shorten

# The same name and meaning here: OpenAI's, then our own, which clients send as `extra_body`.
_PASSED = (
    *(
        "temperature",
        "top_p",
        "presence_penalty",
        "frequency_penalty",
        "seed",
        "stop",
        "logit_bias",
    ),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "num_beams", "length_penalty"),
    *("regex", "choices", "grammar", "priority", "truncate"),
)
_ABOUT_THINKING = "reasoning_effort", "reasoning_budget", "chat_template_kwargs"
_OF_VLLM = {"json": "json_schema", "choice": "choices", "regex": "regex", "grammar": "grammar"}
_TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text", "summary_text"


def options(body: Body, own: Json, *, chat: bool = True) -> Json:
    """The fields that go as they are, vLLM's constraints, and those of `own` that are set."""
    found = body.passed(*_PASSED, *(_ABOUT_THINKING if chat else ()))
    structured = body.take("structured_outputs", Json, {})
    if structured.pop("json_object", None):
        structured.setdefault("json", {"type": "object"})
    for theirs, ours in _OF_VLLM.items():
        value = body.take(f"guided_{theirs}", Any, structured.pop(theirs, None))
        if theirs == "json" and isinstance(value, str):
            value = Body.read(b'{"schema": %b}' % value.encode(errors="replace")).take(
                "schema", Json
            )
        found |= present({ours: value})
    for name in (name for name, value in structured.items() if value):
        raise unsupported(f"structured_outputs.{shorten(name)} is not supported; leave it out")
    return found | present(own)


def schema_of(name: str, format: Json | None) -> Json | None:
    """From `response_format`, `text.format` or `output_config.format`."""
    match format or {"type": "text"}:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise bad_request(
        f"the type of {name} must be text, json_object, or json_schema with a schema", name
    )


def text_of(name: str, content: object) -> str:
    """Of a string, or of parts that are all text."""
    texts = []
    for part in checked(name, [content] if isinstance(content, str) else content or [], list[Any]):
        match part:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"text": str(text)} if part.get("type", "text") in _TEXT_PARTS:
                texts.append(text)
            case {"type": str(kind)} if kind not in _TEXT_PARTS:
                raise unsupported(f"{name} holds {shorten(kind)}, and only text can be read", name)
            case _:
                raise bad_request(f"{name} has a part without text", name)
    return "\n".join(texts)


def tool(declared: Json, parameters: str = "parameters") -> Json:
    """A function in the form that a worker takes. Any other kind runs on its provider's servers."""
    if (kind := declared.get("type") or "function") != "function":
        cure = "declare a function and run it yourself, or give the worker --with-plugins"
        raise unsupported(f"the tool {shorten(str(kind))} is not supported; {cure}", "tools")
    own = checked("tools", declared.get("function", declared), Json)
    fields = {name: own.get(name) for name in ("name", "description", "strict")}
    return {"type": "function", "function": present(fields | {"parameters": own.get(parameters)})}


def offer(tools: Iterable[Json], choice: object) -> Json:
    """`tools` and `tool_choice`, from OpenAI's form of the choice in either API."""
    tools = list(tools)
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(allowed), **rest}} | {
            "type": "allowed_tools",
            "tools": list(allowed),
            **rest,
        }:
            names = [_name_of(each) for each in checked("tool_choice", allowed, list[Json])]
            tools, choice = _only(tools, names), rest.get("mode")
        case dict():
            choice = {"type": "function", "function": {"name": _name_of(choice)}}
    return {"tools": tools or None, "tool_choice": choice}


def call(call_id: object, name: object, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id: object, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def add_to_turn(
    messages: list[Json], *, reasoning: str = "", text: str = "", calls: Sequence[Json] = ()
) -> None:
    """The pieces of an assistant's turn are one message."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    if last is None:
        messages.append(last := {"role": "assistant", "content": ""})
    for name, more in ("reasoning_content", reasoning), ("content", text):
        if more:
            last[name] = "\n".join(filter(None, [last.get(name), more]))
    if calls:
        last.setdefault("tool_calls", []).extend(calls)


def _name_of(named: Json) -> Any:
    return tool(named)["function"].get("name")


def _only(tools: list[Json], names: Collection[Any]) -> list[Json]:
    return [each for each in tools if each["function"].get("name") in names]
