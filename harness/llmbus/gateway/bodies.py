"""From OpenAI's request bodies to the client's options."""

import json
from dataclasses import dataclass
from typing import Any

from llmbus.gateway.errors import ApiError, bad_request
from llmbus.protocol.values import check, shorten

MAX_PROMPTS = 256
_LEGACY_MAX_TOKENS = 16

# The same name and meaning here: OpenAI's, then our own, which its clients send as `extra_body`.
_PASSED = {
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty"),
    *("seed", "stop", "logit_bias"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "num_beams", "length_penalty"),
    *("regex", "choices", "grammar", "priority", "truncate"),
}
_ABOUT_THINKING = ("reasoning_effort", "reasoning_budget", "chat_template_kwargs")
# They concern OpenAI's accounts and storage, and change no reply.
_IGNORED = {
    *("user", "store", "metadata", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
}


@dataclass(frozen=True)
class Asked:
    model: str | None
    stream: bool
    include_usage: bool
    inputs: list[Any]  # prompts, or one list of messages
    options: dict[str, Any]
    echo: bool = False
    one_call: bool = False  # of a tool, at most


class Body:
    """Fields are taken out as they are understood. One that is left over cannot be honoured."""

    def __init__(self, data: bytes) -> None:
        try:
            fields = json.loads(data, strict=False)
        except (ValueError, RecursionError) as error:
            raise bad_request(f"the body is not JSON ({shorten(str(error), 120)})") from None
        if not isinstance(fields, dict):
            raise bad_request("the body must be a JSON object")
        self._fields = {k: v for k, v in fields.items() if v is not None and k not in _IGNORED}

    def take(self, name: str, annotation: Any, default: Any = None) -> Any:
        if name not in self._fields:
            return default
        try:
            return check(name, self._fields.pop(name), annotation)
        except (ValueError, RecursionError) as error:
            raise bad_request(_printable(str(error)), name) from None

    def passed(self, *names: str) -> dict[str, Any]:
        """Those that mean the same to a worker, which checks them."""
        return {name: self._fields.pop(name) for name in names if name in self._fields}

    def close(self) -> str | None:
        """Returns the model's name."""
        model = self.take("model", str)
        for name in map(_printable, map(shorten, self._fields)):
            raise ApiError(400, "unsupported", f"{name} is not supported; leave it out", name)
        return model and _printable(model)

    def finish(self, inputs: list[Any], options: dict[str, Any], **flags: bool) -> Asked:
        stream, passed = self.take("stream", bool, False), self.passed(*_PASSED)
        usage = self.take("stream_options", dict[str, Any], {}).get("include_usage")
        given = {name: value for name, value in options.items() if value is not None}
        return Asked(self.close(), stream, bool(usage), inputs, passed | given, **flags)


def read_chat(data: bytes) -> Asked:
    body = Body(data)
    messages = body.take("messages", list[Any])
    if not messages:
        raise bad_request("messages is required, and must not be empty", "messages")
    logprobs, alternatives = body.take("logprobs", bool), body.take("top_logprobs", int, 0)
    if alternatives and not logprobs:
        raise bad_request('top_logprobs needs "logprobs": true', "top_logprobs")
    if body.take("modalities", list[str], ["text"]) != ["text"]:
        raise ApiError(400, "unsupported", "the only modality is text", "modalities")
    options = {
        "n": body.take("n", int, 1),
        "max_tokens": body.take("max_completion_tokens", int),
        "logprobs": alternatives if logprobs else None,
        "tools": body.take("tools", list[Any]) or None,
        "tool_choice": body.take("tool_choice", Any),
        "json_schema": _schema(body.take("response_format", dict[str, Any], {})),
    }
    options |= {name: body.take(name, Any) for name in _ABOUT_THINKING}
    one_call = not body.take("parallel_tool_calls", bool, True)
    return body.finish([messages], options, one_call=one_call)


def read_completion(data: bytes) -> Asked:
    body = Body(data)
    prompt = body.take("prompt", str | list[Any])
    if prompt is None or prompt == []:
        raise bad_request("prompt is required", "prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    if len(prompts) > MAX_PROMPTS:
        raise bad_request(f"send at most {MAX_PROMPTS} prompts at once", "prompt")
    n, echo = body.take("n", int, 1), body.take("echo", bool, False)
    if body.take("best_of", int, n) not in (1, n):
        raise ApiError(400, "unsupported", "best_of is not supported; use n", "best_of")
    if body.take("suffix", str):
        raise ApiError(400, "unsupported", "suffix is not supported; leave it out", "suffix")
    options = {
        "n": n,
        "max_tokens": body.take("max_tokens", int, _LEGACY_MAX_TOKENS),
        "logprobs": body.take("logprobs", int),
        "json_schema": _schema(body.take("response_format", dict[str, Any], {})),
    }
    if options["max_tokens"] == 0 and not (echo and n == 1):
        raise bad_request("max_tokens 0 needs echo, and an n of 1", "max_tokens")
    if echo and options["logprobs"] is not None and options["max_tokens"] == 1:
        # Scorers drop the last logprob as the generated one, so an end token must be listed too.
        options["ignore_eos"] = True
    return body.finish(prompts, options, echo=echo)


def _schema(response_format: dict[str, Any]) -> dict[str, Any] | None:
    match response_format:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    if response_format and response_format.get("type") != "text":
        kinds = "text, json_object, or json_schema with json_schema.schema"
        raise bad_request(f"the type of response_format must be {kinds}", "response_format")
    return None


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
