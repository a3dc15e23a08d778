"""Each client as its users call it: a plain turn, a streamed one, a tool loop, a typed result."""

import asyncio
import json
import re
from pathlib import Path
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the capital of France?"
ASKED = [{"role": "user", "content": QUESTION}]
REPORT = "It is -3 in Oslo."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def weather(city: str) -> str:
    """Says how warm it is."""
    return f"-3 in {city}"


@pytest.fixture
def where(address):
    return {"base_url": f"{address}/v1", "api_key": "secret"}


@pytest.fixture
def client(where):
    """It checks every answer and every event against its own types."""
    with openai.OpenAI(**where, max_retries=0, _strict_response_validation=True) as client:
        yield client


def test_openai_chat(client):
    chat, asked = client.chat.completions, {"model": "default", "messages": ASKED}
    text = chat.create(**asked).choices[0].message.content
    assert "Paris" in text
    with chat.stream(**asked, logprobs=True) as stream:
        assert stream.get_final_completion().choices[0].message.content == text
    assert isinstance(
        chat.parse(**asked, response_format=Capital).choices[0].message.parsed, Capital
    )

    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    said = chat.create(model="agent", messages=ASKED, tools=tools).choices[0].message
    [call] = said.tool_calls
    result = weather(**json.loads(call.function.arguments))
    messages = [*ASKED, said, {"role": "tool", "tool_call_id": call.id, "content": result}]
    answer = chat.create(model="agent", messages=messages, tools=tools)
    assert answer.choices[0].message.content == REPORT


def test_openai_responses(client):
    api, asked = client.responses, {"model": "default", "input": QUESTION}
    text = api.create(**asked).output_text
    assert "Paris" in text
    with api.stream(**asked, top_logprobs=1) as stream:
        deltas = [event for event in stream if event.type == "response.output_text.delta"]
        assert deltas[-1].snapshot == stream.get_final_response().output_text == text
    assert "".join(token.token for event in deltas for token in event.logprobs) == text
    assert isinstance(api.parse(**asked, text_format=Capital).output_parsed, Capital)
    with api.stream(**asked, text_format=Capital) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Capital)

    asked = {
        "model": "agent",
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    }
    with api.stream(**asked, input=QUESTION) as stream:
        first = stream.get_final_response()
    thought, call = first.output
    assert thought.content[0].text == "Let me see."
    output = weather(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    assert api.create(**asked, input=[result], previous_response_id=first.id).output_text == REPORT


def test_anthropic(address):
    client = anthropic.Anthropic(
        base_url=address, api_key="secret", _strict_response_validation=True
    )
    api, asked = client.messages, {"model": "default", "messages": ASKED, "max_tokens": 40}
    message = api.create(**asked)
    assert ("Paris" in message.content[0].text, message.stop_reason) == (True, "end_turn")
    with api.stream(**asked) as stream:
        assert "".join(stream.text_stream) == message.content[0].text
        usage = stream.get_final_message().usage
    count = api.count_tokens(model="default", messages=ASKED).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count
    assert isinstance(api.parse(**asked, output_format=Capital).parsed_output, Capital)
    thread = client.beta.messages.thread(
        **asked, unsupported_request_behavior="continue_unthreaded"
    )
    assert thread.send().content[0].text == message.content[0].text
    assert "agent" in [model.id for model in client.models.list()]
    with pytest.raises(anthropic.NotFoundError, match="choose from"):
        api.create(**asked | {"model": "claude"})

    asked |= {"model": "agent", "max_tokens": 2000, "thinking": {"type": "adaptive"}}
    for stream in False, True:
        tools = [anthropic.beta_tool(weather)]
        turns = client.beta.messages.tool_runner(**asked, tools=tools, stream=stream)
        first, last = (turn.get_final_message() if stream else turn for turn in turns)
        thought, use = first.content
        assert (thought.thinking, use.input) == ("Let me see.", {"city": "Oslo"})
        assert (first.stop_reason, last.content[-1].text) == ("tool_use", REPORT)


def test_the_agents_sdk(where):
    async def run():
        client = openai.AsyncOpenAI(**where)
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))

        async def output(stream=False, **options):
            agent = agents.Agent(name="Test", **options)
            if not stream:
                return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert len([event async for event in result.stream_events()]) > 5
            return result.final_output

        for stream in False, True:
            assert "Paris" in await output(stream, model="default")
            assert (
                await output(stream, model="agent", tools=[agents.function_tool(weather)]) == REPORT
            )
        assert isinstance(await output(model="default", output_type=Capital), Capital)

    asyncio.run(run())


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
def test_pydantic_ai(address, where, kind):
    def agent(name, **options):
        provider = OpenAIProvider(**where)
        if kind is AnthropicModel:
            provider = AnthropicProvider(base_url=address, api_key="secret")
        return pydantic_ai.Agent(kind(name, provider=provider), **options)

    async def run():
        text = (await agent("default").run(QUESTION)).output
        assert "Paris" in text
        async with agent("default").run_stream(QUESTION) as stream:
            assert "".join([piece async for piece in stream.stream_text(delta=True)]) == text
        assert (await agent("agent", tools=[weather]).run(QUESTION)).output == REPORT
        for name in "default", "agent":
            assert isinstance(
                (await agent(name, output_type=Capital).run(QUESTION)).output, Capital
            )

    asyncio.run(run())


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_langchain(address, where, api):
    def model(name):
        if api == "messages":
            return ChatAnthropic(model=name, base_url=address, api_key="secret", max_tokens=200)
        return ChatOpenAI(model=name, use_responses_api=api == "responses", **where)

    text = model("default").invoke(QUESTION).text
    assert "Paris" in text
    assert "".join(chunk.text for chunk in model("default").stream(QUESTION)) == text
    state = create_agent(model("agent"), [weather]).invoke({"messages": ASKED})
    assert state["messages"][-1].text == REPORT
    assert isinstance(model("default").with_structured_output(Capital).invoke(QUESTION), Capital)


def test_embedding_classes(where):
    client = openai.OpenAI(**where)
    texts = ["The moon pulls the sea.", "Yeast."]
    expected = [
        each.embedding for each in client.embeddings.create(model="embeddings", input=texts).data
    ]
    assert [len(each) for each in expected] == [384, 384]
    embedder = pydantic_ai.Embedder(
        OpenAIEmbeddingModel("embeddings", provider=OpenAIProvider(**where))
    )
    assert list(embedder.embed_documents_sync(texts).embeddings) == expected
    theirs = OpenAIEmbeddings(model="embeddings", check_embedding_ctx_length=False, **where)
    assert theirs.embed_documents(texts) == expected


def test_the_manual(address, capsys):
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(blocks) == 5
    for block in blocks:
        code = block.replace("http://127.0.0.1:8000", address).replace('"unused"', '"secret"')
        exec(code, {})  # noqa: S102
        assert "Paris" in capsys.readouterr().out
