"""What coding agents send, on the wire. `tests/clients` has the agents themselves."""

import json
from types import SimpleNamespace

import openai
import pydantic
import pytest
from openai.types.responses import ResponseItemList, ResponseStreamEvent

from tests.gateway.test_images import picture, url
from tests.support.actors import Says, acting
from tests.support.commands import gateway
from tests.support.scripted import counted, scripted
from tests.support.web import chat_line, connect, fetch, finished, server_sent, submit_batch, user
from tests.support.workers import thread_worker
from tests.worker.test_reasoning import CLOSED, call

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
OBJECT = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "description": "Looks up.", "parameters": OBJECT}
SPACE = {"type": "namespace", "name": "sky", "description": "About the sky.", "tools": [WEATHER]}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /[+].*/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": OBJECT}
PICTURE = url(picture(1200, 1200, "BMP"))  # It is larger than a worker's message may be.


@pytest.fixture(scope="module")
def site(server):
    model = Says("")
    with (
        thread_worker(server.url, "thinker", load=acting(model)) as bus,
        thread_worker(server.url, "counter", "--max-context", 4000, load=scripted()) as other,
        thread_worker(server.url, "bounded", "--max-new-tokens", 9, load=scripted()) as third,
        gateway(*(f"--queue={each.queue}" for each in (bus, other, third)), bus=bus) as address,
        connect(address) as client,
    ):

        def post(path, said="Yes.", **body):
            model.text, model.after = f"Hm.{CLOSED}{said}", {CLOSED: said}
            response = fetch(address, path, body)
            return server_sent(response.text) if body.get("stream") else json.loads(response.text)

        yield SimpleNamespace(model=model, post=post, client=client)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_label_is_accepted_and_any_other_unknown_field_is_refused(site, path):
    body = {"input" if path == RESPONSES else "messages": user("Go")}
    labels = {"client_metadata": {"a": 1}, "metadata": {"n": [1]}, "session_id": "s", "tags": []}
    assert "usage" in site.post(path, **body, **labels)
    for name in ("conversation_id", "candidate_labels"):
        assert (
            f"{name} is not supported" in site.post(path, **body, **{name: "x"})["error"]["message"]
        )


@pytest.mark.parametrize(
    ("path", "field", "hosted", "forced"),
    [
        (RESPONSES, "input", {"type": "web_search"}, {"type": "web_search"}),
        (CHAT, "messages", {"type": "web_search_preview"}, "required"),
        (MESSAGES, "messages", {"type": "web_search_20250305", "name": "w"}, {"type": "any"}),
        (
            MESSAGES,
            "messages",
            {"type": "web_fetch_20250910", "name": "w"},
            {"type": "tool", "name": "w"},
        ),
    ],
    ids=range(4),
)
def test_a_hosted_tool_is_left_out_unless_it_is_forced(site, path, field, hosted, forced):
    body = {field: user("Go"), "tools": [hosted]}
    assert site.post(path, **body)["warnings"] == [f"the hosted tool {hosted['type']} was left out"]
    refusal = site.post(path, **body, tool_choice=forced)["error"]["message"]
    assert f"the tool {hosted['type']} is not supported" in refusal
    unknown = site.post(path, **body | {"tools": [{"type": "local_shell"}]})
    assert "the tool local_shell is not supported" in unknown["error"]["message"]


@pytest.mark.parametrize(
    ("said", "item", "deltas"),
    [
        (
            call("sky__weather", "city", "Oslo"),
            {"type": "function_call", "namespace": "sky", "name": "weather"},
            ['{"city": "Oslo"}'],
        ),
        (call("patch", "input", '+"a"'), {"type": "custom_tool_call", "name": "patch"}, ['+"a"']),
        (
            call("tool_search", "city", "Oslo"),
            {"type": "tool_search_call", "arguments": {"city": "Oslo"}},
            [],
        ),
    ],
    ids=["namespace", "custom", "search"],
)
def test_a_clients_tool_comes_back_in_its_own_form(site, said, item, deltas):
    body = {"tools": [SPACE, PATCH, SEARCH], "reasoning": {"effort": "none"}}
    events = site.post(RESPONSES, said, input="Go", stream=True, **body)
    assert [EVENT.validate_python(e).delta for e in events if "delta" in e] == deltas
    [made] = EVENT.validate_python(events[-1]).response.to_dict()["output"]
    assert made.items() >= item.items()
    assert "About the sky.\\nLooks up." in site.model.prompts[-1]
    assert GRAMMAR["definition"] in site.model.prompts[-1]

    result = {"type": made["type"] + "_output", "call_id": made["call_id"], "output": "-3"}
    if item["type"] == "tool_search_call":
        result |= {"type": "tool_search_output", "tools": []}
    site.post(RESPONSES, input=[*user("Go"), made, result], **body)
    assert said in site.model.prompts[-1]


def test_a_choice_may_name_a_tool_of_any_kind_and_names_may_not_clash(site):
    choices = (
        {"type": "custom", "name": "patch"},
        {"type": "function", "namespace": "sky", "name": "weather"},
    )
    calls = call("patch", "input", "+a"), call("sky__weather", "city", "Oslo")
    for choice, said in zip(choices, calls, strict=True):
        site.model.text = f"Hm.{CLOSED}Well"
        site.model.after = {"<tool_call>": said.removeprefix("<tool_call>")}
        made = site.client.responses.create(input="Go", tools=[SPACE, PATCH], tool_choice=choice)
        assert made.output[-1].name == choice["name"]
    clash = site.post(RESPONSES, input="Go", tools=[SPACE, WEATHER | {"name": "sky__weather"}])
    assert "rename one" in clash["error"]["message"]


def test_a_tool_that_a_search_found_leaves_the_start_of_the_prompt_alone(site):
    tools = [SEARCH, WEATHER | {"name": "secret", "defer_loading": True}]
    first = site.post(RESPONSES, call("tool_search", "city", "x"), input="Go", tools=tools)
    before = site.model.prompts[-1]
    found = {"type": "tool_search_output", "call_id": first["output"][-1]["call_id"]}
    chain = {"tools": tools, "previous_response_id": first["id"]}
    second = site.post(RESPONSES, input=[found | {"tools": [SPACE]}], **chain)
    assert site.model.prompts[-1].startswith(before) and "secret" not in before
    assert 'can now be called: {"name": "sky__weather"' in site.model.prompts[-1]
    chain["previous_response_id"] = second["id"]
    third = site.post(RESPONSES, call("sky__weather", "city", "Oslo"), input="Now", **chain)
    assert third["output"][-1]["namespace"] == "sky"

    site.post(RESPONSES, input="Go", tools=[{"type": "tool_search"}, tools[1]])
    assert "secret" in site.model.prompts[-1]  # No search could find it.


def exchange(*result):
    used = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    answered = {"type": "tool_result", "tool_use_id": "a", "content": list(result)}
    later = {"role": "assistant", "content": [used]}, {"role": "user", "content": [answered]}
    return [*user("Go"), *later]


REFERENCE = {"type": "tool_reference", "tool_name": "weather"}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}


@pytest.mark.parametrize(
    "messages",
    [exchange(REFERENCE, REFERENCE), [*user("Go"), {"role": "system", "content": [ADDITION]}]],
    ids=["reference", "addition"],
)
def test_anthropics_deferred_tools(site, messages):
    deferred = {"name": "weather", "description": "Looks up.", "defer_loading": True}
    tools = [{"name": "find", "input_schema": OBJECT}, deferred | {"input_schema": OBJECT}]
    site.post(MESSAGES, messages=user("Go"), tools=tools)
    head = site.model.prompts[-1].partition("Go")[0]
    answer = site.post(MESSAGES, call("weather", "city", "Oslo"), messages=messages, tools=tools)
    assert answer["content"][0]["input"] == {"city": "Oslo"} and "warnings" not in answer
    assert "weather" not in head and site.model.prompts[-1].startswith(head)
    assert site.model.prompts[-1].count("Looks up.") == 1


def test_a_removed_tool_is_withdrawn_and_none_is_described_twice(site):
    removal = ADDITION | {"type": "tool_removal"}
    tools = [{"name": "find"}, {"name": "weather", "description": "Looks up."}]
    for changes, times in ([removal], 0), ([ADDITION, removal] * 50 + [ADDITION], 2):
        messages = [*user("Go"), {"role": "system", "content": changes}]
        site.post(MESSAGES, messages=messages, tools=tools)
        assert site.model.prompts[-1].count("Looks up.") == times


def test_a_chat_has_no_search_so_it_lists_a_deferred_tool(site):
    site.post(CHAT, messages=user("Go"), tools=[WEATHER | {"defer_loading": True}])
    assert "Looks up." in site.model.prompts[-1]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"metadata": {"a": "x" * (5 << 20)}}, "too_large"),
        ({"tools": [SPACE | {"name": "x" * 1000}]}, "bad_request"),
    ],
    ids=["metadata", "namespace"],
)
def test_what_no_worker_sees_has_its_limits_too(site, body, code):
    assert site.post(RESPONSES, input="Go", **body)["error"]["code"] == code


def test_a_picture_from_a_tool_becomes_a_note_and_a_users_is_refused(site):
    image = {"type": "image", "source": {"type": "base64", "data": PICTURE}}
    beside = exchange("Read.")
    beside[-1]["content"].append(image | {"type": "document"})
    made = {"type": "function_call", "call_id": "a", "name": "find", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a"}
    output["output"] = [{"type": "input_image", "image_url": PICTURE}]
    in_chat = [{"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "find"}}]}]
    in_chat.append({"role": "tool", "content": [{"type": "image_url", "image_url": PICTURE}]})
    for path, body in [
        (MESSAGES, {"messages": exchange(image)}),
        (MESSAGES, {"messages": beside}),
        (RESPONSES, {"input": [*user("Go"), made, output]}),
        (CHAT, {"messages": user("Go") + in_chat}),
    ]:
        site.model.prompts.clear()
        assert "usage" in site.post(path, **body)
        assert "which you cannot see" in site.model.prompts[-1]
    refusal = site.post(MESSAGES, messages=user([image]))["error"]["message"]
    assert "reads only text" in refusal


def test_the_billing_header_and_a_spent_reminder_are_not_in_the_prompt(site):
    header = "x-anthropic-billing-header: cc_version=2.1; cch=a1b2c;"
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    messages = [*user("Go"), reminder, {"role": "assistant", "content": "Yes."}, *user("On")]
    for system in [{"text": header}, {"text": "Be brief."}], f"{header}\nBe brief.":
        site.post(MESSAGES, system=system, messages=messages)
        assert site.model.prompts[-1].startswith("<|im_start|>system:\nBe brief.<|im_end|>")
        assert "Hurry" not in site.model.prompts[-1]


def test_without_a_limit_a_reply_may_fill_the_context_unless_the_operator_set_one(site):
    for model, expected in ("counter", counted(800)), ("bounded", counted(5)):
        chat = site.client.chat.completions.create(model=model, messages=user("count 800"))
        response = site.client.responses.create(model=model, input="count 800")
        assert chat.choices[0].message.content == response.output_text == expected


def test_anthropics_clients_learn_what_they_need_to_compact(site):
    body = {"model": "counter", "max_tokens": 32_000}
    events = site.post(MESSAGES, messages=user("count 2000"), stream=True, **body)
    prompt = site.post(f"{MESSAGES}/count_tokens", messages=user("count 2000"), **body)
    assert events[0]["message"]["usage"]["input_tokens"] == prompt["input_tokens"] == 29
    assert events[-2]["delta"]["stop_reason"] == "model_context_window_exceeded"
    short = site.post(MESSAGES, messages=user("count 9"), **body | {"max_tokens": 3})
    assert short["stop_reason"] == "max_tokens"
    error = site.post(MESSAGES, messages=user("x" * 5000), **body)["error"]
    assert error["message"] == "prompt is too long: 5019 tokens > 3999 maximum"
    listed = site.client.models.retrieve("counter")
    assert (listed.max_input_tokens, listed.max_tokens, listed.max_model_len) == (4000,) * 3


def test_the_routes_below_responses(site):
    api, asked = site.client.responses, {"model": "thinker", "tools": [PATCH], "instructions": "S"}
    first = site.post(RESPONSES, call("patch", "input", "+a"), input="Go", **asked)
    assert (
        api.input_tokens.count(input="Go", **asked).input_tokens == first["usage"]["input_tokens"]
    )

    result = {"type": "custom_tool_call_output", "call_id": first["output"][-1]["call_id"]}
    chained = {"input": [result | {"output": "Done."}], "previous_response_id": first["id"]}
    second = site.post(RESPONSES, **chained, **asked)["id"]
    whole = ResponseItemList.model_validate(
        api.input_items.with_raw_response.list(second).http_response.json()
    )
    kinds = ["message", "reasoning", "custom_tool_call", "custom_tool_call_output"]
    assert [item.type for item in whole.data] == kinds[::-1] and whole.data[1].input == "+a"
    assert [item.type for item in api.input_items.list(second, limit=1, order="asc")] == kinds

    with pytest.raises(openai.BadRequestError, match="compact is not supported"):
        api.compact(model="thinker", input="Go")
    with pytest.raises(openai.NotFoundError, match="llmbus does not serve it"):
        site.client.conversations.create()


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_files_are_listed_as_they_came_and_can_be_deleted_while_paging(site, order):
    files = site.client.files
    for old in files.list():
        files.delete(old.id)
    names = [files.create(file=("a.jsonl", b"{}"), purpose="batch").id for _ in range(7)]
    deleted = [files.delete(file.id).id for file in files.list(limit=2, order=order)]
    assert deleted == (names if order == "asc" else names[::-1])


def test_a_line_separator_in_a_batchs_answer_is_escaped(site):
    line = chat_line("a", "say one\u2028two\u2029three\x85four", model="counter")
    batch = finished(site.client, submit_batch(site.client, [line]))
    [result] = map(json.loads, site.client.files.content(batch.output_file_id).iter_lines())
    message = result["response"]["body"]["choices"][0]["message"]
    assert message["content"] == "one\u2028two\u2029three\x85four"
