import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.commands import examples, gateway
from tests.support.models import SMOL
from tests.support.web import fetch

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as openai calls completions

SKY = [{"role": "user", "content": "What colour is the sky?"}]


@pytest.fixture(scope="module")
def address(smol):
    with gateway(bus=smol) as address:
        yield address


@pytest.fixture
def client(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_parse_helper(client):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    answer = client.chat.completions.parse(model=SMOL, messages=SKY, response_format=Answer)
    assert isinstance(answer.choices[0].message.parsed, Answer)


def test_a_forced_tool_call(client):
    schema = {"type": "object", "properties": {"day": {"enum": ["today"]}}, "required": ["day"]}
    tool = {"type": "function", "function": {"name": "sky", "parameters": schema}}
    choice = {"type": "function", "function": {"name": "sky"}}
    answer = client.chat.completions.create(
        model=SMOL, messages=SKY, tools=[tool], tool_choice=choice
    )
    call = answer.choices[0].message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments)["day"]) == ("sky", "today")


def test_chat_logprobs_streamed_or_not(client):
    options = {"model": SMOL, "messages": SKY, "max_tokens": 4, "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(**options) as stream:
        [streamed] = [event.content for event in stream if event.type == "logprobs.content.done"]
    choice = client.chat.completions.create(**options).choices[0]
    for tokens in (streamed, choice.logprobs.content):
        assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
        assert all([t.token for t in token.top_logprobs][:1] == [token.token] for token in tokens)


@pytest.mark.extended
def test_echo_scores_a_prompt_as_transformers_does(client):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = "The capital of France is Paris."
    ids = tokenizer.encode(text)
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = [logprobs[place, token].item() for place, token in enumerate(ids[1:])]

    # As lm-eval asks and reads, also when the one generated token is the end token.
    for prompt, bias in [(text, {}), ([ids], {tokenizer.eos_token_id: 100})]:
        options = {"max_tokens": 1, "logprobs": 1, "echo": True, "logit_bias": bias}
        found = client.completions.create(model=SMOL, prompt=prompt, **options).choices[0].logprobs
        assert found.token_logprobs[0] is None
        assert found.token_logprobs[1:-1] == pytest.approx(expected, abs=2e-3)
        assert "".join(found.tokens[:-1]) == text
        assert found.text_offset[-1] == len(text)


def test_the_manual(smol, address, capsys):
    names = {"__name__": __name__}
    for example in examples("gateway.md"):
        code = example.replace("http://127.0.0.1:8000", address).replace(
            '"default"', repr(smol.queue)
        )
        exec(code, names)  # noqa: S102
    names["client"].close()
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        ({"guided_choice": ["mauve"]}, "mauve"),
        ({"guided_regex": "7{3}"}, "777"),
        ({"guided_json": '{"const": 7}'}, "7"),
        ({"structured_outputs": {"json": {"const": 7}}}, "7"),
        ({"structured_outputs": {"choice": ["mauve"]}}, "mauve"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
    ],
)
def test_other_servers_spellings_of_a_constraint(client, body, allowed):
    answer = client.chat.completions.create(model=SMOL, messages=SKY, extra_body=body)
    assert answer.choices[0].message.content.strip() == allowed


def test_each_chunk_has_its_logprobs_with_their_real_bytes(client):
    text = "a 𪚥 ꙮ b"  # no vocabulary has these two whole
    options = {"model": SMOL, "extra_body": {"regex": text}, "stream": True}
    chunks = client.chat.completions.create(messages=SKY, logprobs=True, **options)
    said = [chunk.choices[0] for chunk in chunks if chunk.choices[0].delta.content]
    tokens = [[bytes(token.bytes) for token in each.logprobs.content] for each in said]
    assert b"".join(map(b"".join, tokens)).decode() == text
    assert (len(tokens) > 3, max(map(len, tokens)) > 1) == (True, True)

    chunks = client.completions.create(prompt="Say:", logprobs=0, echo=True, **options)
    found = [chunk.choices[0].logprobs for chunk in chunks]
    places = [pair for each in found for pair in zip(each.tokens, each.text_offset, strict=True)]
    assert places[-1] == (" b", len(f"Say:{text}") - 2)
    assert {f"Say:{text}"[offset] for token, offset in places if token == "\ufffd"} == {"𪚥", "ꙮ"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat/completions", "completions", "messages", "responses"])
def test_choices_come_with_their_probabilities(address, api, stream):
    asked = {"completions": {"prompt": "The sky is "}, "responses": {"input": SKY}}
    body = asked.get(api, {"messages": SKY}) | {"choices": ["blue", "tartan"], "stream": stream}
    text = fetch(address, f"/v1/{api}", body).text
    [shares] = map(json.loads, re.findall(r'"probabilities":(\{.*?\})', text))
    assert (list(shares), sum(shares.values())) == (["blue", "tartan"], pytest.approx(1))
    assert shares["blue"] > 0.9


@pytest.mark.parametrize("stream", [False, True])
def test_a_format_that_is_not_enforced_is_warned_of(address, stream):
    schema = {"type": "json_object", "schema": {"type": "string", "format": "phone"}}
    body = {"prompt": "Call", "max_tokens": 2, "response_format": schema, "stream": stream}
    assert re.search(r'"warnings":\["[^]]*phone', fetch(address, "/v1/completions", body).text)


def test_callers_with_other_keys_share_no_prefix(client):
    def cached(key):
        messages = [{"role": "user", "content": "A private matter. " * 20}]
        options = {"messages": messages, "max_tokens": 1, "prompt_cache_key": key}
        usage = client.chat.completions.create(model=SMOL, **options).usage
        return usage.prompt_tokens_details.cached_tokens

    assert (cached("a"), cached("b"), cached("a") > 64) == (0, 0, True)
