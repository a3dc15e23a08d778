"""A model that thinks, through the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.actors import Says, acting
from tests.support.commands import gateway
from tests.support.web import fetch
from tests.support.workers import thread_worker

ASKED = [{"role": "user", "content": "Go"}]
CLOSED = "\n</think>\n\n"


class Weather(pydantic.BaseModel):
    city: Literal["Oslo"]


@pytest.fixture(scope="module")
def model():
    return Says("", {CLOSED: "Four."})


@pytest.fixture(scope="module")
def chat(server, model):
    with (
        thread_worker(server.url, "thinker", load=acting(model)) as bus,
        gateway(bus=bus) as address,
        openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as client,
    ):
        yield client.chat.completions


def test_thinking_comes_under_both_names(chat, model):
    model.text = f"Easy.{CLOSED}Four."
    plain = chat.create(model="thinker", messages=ASKED, reasoning_effort="high")
    with chat.stream(model="thinker", messages=ASKED) as stream:
        streamed = stream.get_final_completion()
    for message in (answer.choices[0].message for answer in (plain, streamed)):
        assert (message.content, message.reasoning_content, message.reasoning) == (
            "Four.",
            "Easy.",
            "Easy.",
        )
        assert chat.create(model="thinker", messages=[*ASKED, message, *ASKED]).choices
    assert plain.usage.completion_tokens_details.reasoning_tokens == 7
    short = chat.create(model="thinker", messages=ASKED, extra_body={"reasoning_budget": 2})
    assert short.choices[0].message.reasoning == "Ea"


def test_a_typed_agent_gets_a_valid_call_or_a_valid_answer(chat, model):
    typed = {"tools": [openai.pydantic_function_tool(Weather)], "response_format": Weather}
    model.text = f"Hm.{CLOSED}<tool_call>\n<function=Weather>\n<parameter=town>"
    asked = chat.parse(model="thinker", messages=ASKED, **typed).choices[0].message
    assert asked.tool_calls[0].function.parsed_arguments == Weather(city="Oslo")

    model.text = f"Hm.{CLOSED}It is cold."
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "-3"}
    answer = chat.parse(model="thinker", messages=[*ASKED, asked, result], **typed)
    assert answer.choices[0].message.parsed == Weather(city="Oslo")


def test_a_strict_tool_is_held_to_its_schema(server):
    model = Says("</think>\n\n<tool_call>\n<function=sky>\n<parameter=town>\n3\n</parameter>\n")
    model.text += "</function>\n</tool_call>"
    schema = {"type": "object", "properties": {"day": {"enum": ["today"]}}, "required": ["day"]}
    schema["additionalProperties"] = False
    with thread_worker(server.url, load=acting(model)) as bus, gateway(bus=bus) as address:
        for strict, expected in (False, ["town"]), (True, ["day"]):
            tool = {"function": {"name": "sky", "parameters": schema, "strict": strict}}
            answer = fetch(address, "/v1/chat/completions", {"messages": ASKED, "tools": [tool]})
            [call] = json.loads(answer.text)["choices"][0]["message"]["tool_calls"]
            assert list(json.loads(call["function"]["arguments"])) == expected
