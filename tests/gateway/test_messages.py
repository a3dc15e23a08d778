"""Anthropic's Messages API on the wire. `tests/clients` has its official client."""

import json
from types import SimpleNamespace

import pytest

from tests.support.actors import Says, acting
from tests.support.commands import gateway
from tests.support.web import fetch, server_sent, user
from tests.support.workers import thread_worker

CLOSED = "\n</think>\n\n"
THINKING = {"type": "enabled", "budget_tokens": 1024}
KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def site(server):
    model = Says(f"Hm.{CLOSED}One, two.", {CLOSED: "One, two."})
    with (
        thread_worker(server.url, load=acting(model)) as bus,
        gateway("--api-key", "secret", bus=bus) as address,
    ):

        def post(path="/v1/messages", headers=KEY, **body):
            return fetch(
                address, path, {"messages": user("Go"), "max_tokens": 99} | body, **headers
            )

        yield SimpleNamespace(model=model, post=post, ask=lambda **b: json.loads(post(**b).text))


def test_thinking_is_off_unless_it_is_asked_for(site):
    assert site.ask()["content"] == [{"type": "text", "text": "One, two."}]
    thought, text = site.ask(thinking=THINKING)["content"]
    assert (thought["type"], thought["thinking"], text["text"]) == ("thinking", "Hm.", "One, two.")
    assert site.ask(thinking=THINKING | {"budget_tokens": 1})["content"][0]["thinking"] == "H"


@pytest.mark.parametrize(
    "thread", [{"type": "create"}, {"type": "continue", "previous_message_id": "msg_1"}]
)
def test_a_thread_is_refused_with_the_code_that_clients_recover_from(site, thread):
    error = site.ask(thread=thread, messages=[])["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}
    assert "send all messages" in error["message"]


@pytest.mark.parametrize(
    ("body", "text", "reason", "sequence"),
    [
        ({}, "One, two.", "end_turn", None),
        ({"max_tokens": 2}, "On", "max_tokens", None),
        ({"stop_sequences": ["never", ", t"]}, "One", "stop_sequence", ", t"),
    ],
)
def test_stop_reasons_streamed_or_not(site, body, text, reason, sequence):
    whole, events = site.ask(**body), server_sent(site.post(stream=True, **body).text)
    ending = {"stop_reason": reason, "stop_sequence": sequence}
    assert whole["content"][0]["text"] == text
    assert {name: whole[name] for name in ending} == ending == events[-2]["delta"]
    assert "".join(event["delta"]["text"] for event in events[2:-3]) == text
    assert [event["type"] for event in events[:2] + events[-3:]] == [
        *("message_start", "content_block_start", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


def test_a_conversation_gives_the_prompt_that_chat_gives(site):
    schema = {"type": "object"}
    use = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "down", "is_error": True}
    body = {
        "system": [{"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "weather", "input_schema": schema}],
        "thinking": THINKING,
        "messages": [
            *user([{"type": "text", "text": "Go"}, {"type": "text", "text": "on"}]),
            {"role": "assistant", "content": [thought, {"type": "text", "text": "Ok"}, use]},
            *user([result]),
        ],
    }
    usage = site.ask(**body)["usage"]
    assert site.ask(path="/v1/messages/count_tokens", **body) == {
        "input_tokens": usage["input_tokens"]
    }

    call = {"id": "t1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    site.ask(
        path="/v1/chat/completions",
        tools=[{"type": "function", "function": {"name": "weather", "parameters": schema}}],
        messages=[
            {"role": "system", "content": "Rules."},
            *user("Go\non"),
            {
                "role": "assistant",
                "content": "Ok",
                "reasoning_content": "Hm.",
                "tool_calls": [call],
            },
            {"role": "tool", "tool_call_id": "t1", "content": "Error: down"},
        ],
    )
    assert site.model.prompts[-1] == site.model.prompts[-2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "kind", "problem"),
    [
        ({"headers": {"x-api-key": "wrong"}}, 401, "authentication_error", "API key"),
        ({"model": "claude"}, 404, "not_found_error", "choose from"),
        ({"messages": user("x" * 20_000)}, 400, "invalid_request_error", "prompt is too long"),
        ({"messages": user([{"type": "image"}])}, 400, "invalid_request_error", "image"),
        ({"messages": [{"content": 5}]}, 400, "invalid_request_error", "without text"),
        ({"tools": [{"type": "bash_20250124"}]}, 400, "invalid_request_error", "bash_20250124"),
        ({"tool_choice": {"type": "all"}}, 400, "invalid_request_error", "tool_choice"),
    ],
    ids=range(7),
)
def test_errors_have_anthropics_shape(site, body, status, kind, problem, stream):
    response = site.post(stream=stream, **body)
    found = json.loads(response.text)
    assert (response.status, found["type"], found["error"]["type"]) == (status, "error", kind)
    assert problem in found["error"]["message"]
