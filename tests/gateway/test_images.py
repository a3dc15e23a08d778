"""Images and PDFs through every API, to a scripted model that names the size of each."""

import base64
import hashlib
import io
import json
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest
from PIL import Image

from tests.support.commands import gateway
from tests.support.scripted import obey, scripted
from tests.support.seer import IMAGE_TOKENS, seeing, sizes_in
from tests.support.servers import wait_until
from tests.support.web import (
    chat_line,
    connect,
    fetch,
    finished,
    holding,
    results,
    send,
    submit_batch,
    user,
)
from tests.support.workers import Bus, thread_worker

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
APIS = CHAT, RESPONSES, MESSAGES
DAY = 86_400


def picture(width, height, kind="PNG", **options):
    Image.new("RGB", (width, height), "teal").save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def image(api, source):
    """The API's part for a picture's bytes, or for a URL."""
    if api == MESSAGES:
        is_url = isinstance(source, str)
        inner = {"url": source} if is_url else {"data": base64.b64encode(source).decode()}
        return {"type": "image", "source": {"type": "url" if is_url else "base64", **inner}}
    source = source if isinstance(source, str) else url(source)
    if api == RESPONSES:
        return {"type": "input_image", "image_url": source, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": source, "detail": "low"}}


def document(api, data=None, **fields):
    if api == MESSAGES:
        inner = {"type": "base64", "data": base64.b64encode(data).decode()} if data else {}
        return {"type": "document", "source": {"type": "file", **inner, **fields}}
    fields |= {"file_data": url(data), "filename": "a.pdf"} if data else {}
    return {"type": "file", "file": fields} if api == CHAT else {"type": "input_file", **fields}


def words(text):
    return {"type": "text", "text": text}


def with_result(api, *parts):
    """A conversation that ends with a tool's result."""
    if api == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": parts}
    elif api == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]}
        result = {"role": "tool", "content": parts}
    else:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
        [result] = user([{"type": "tool_result", "tool_use_id": "a", "content": list(parts)}])
    return [*user("Go"), call, result]


@pytest.fixture(scope="module")
def site(server):
    prompts = []

    def noting(script):
        return lambda prompt: prompts.append(prompt) or script(prompt)

    seer = seeing(noting(sizes_in))
    with (
        thread_worker(server.url, "seer", load=seer) as bus,
        thread_worker(server.url, "other", "--reply-ttl", 2 * DAY, load=seeing()) as other,
        thread_worker(server.url, "reader", load=scripted(noting(obey))) as reader,
        gateway(*(f"--queue={each.queue}" for each in (bus, other, reader)), bus=bus) as address,
        connect(address) as client,
    ):

        def post(path, messages, **body):
            body["input" if path.startswith(RESPONSES) else "messages"] = messages
            return json.loads(fetch(address, path, body).text)

        buses = {"bus": bus, "other": other, "reader": reader, "jobs": seer.backend.jobs}
        yield SimpleNamespace(post=post, client=client, address=address, prompts=prompts, **buses)


def kept_seconds(bus, data):
    """For how long the queue keeps this blob, or None if it does not have it."""
    if bus.redis.exists(bus.key(f"blob:{sha256(data)}")):
        return bus.redis.zscore(bus.key("blobs"), sha256(data)) / 1000 - time.time()
    return None


@pytest.mark.parametrize("api", APIS)
def test_pictures_keep_their_places_in_a_turn_and_across_turns(site, api):
    files = picture(3, 5), picture(7, 2, "JPEG"), picture(4, 4)
    a, b, c = (image(api, data) for data in files)
    earlier = [*user([a, words("or"), b]), {"role": "assistant", "content": "Both."}]
    messages = [*earlier, *user([words("And"), c])]
    answer = site.post(api, messages)
    prompt = site.prompts[-1].replace("<image>", "")
    assert "user\n[3x5]or[7x2]<|im_end|>" in prompt and "user\nAnd[4x4]<|im_end|>" in prompt
    assert [each.picture.blob for each in site.jobs[-1].images] == list(map(sha256, files))
    usage = answer["usage"]
    if api != MESSAGES:
        details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
        assert details["image_tokens"] == 3 * IMAGE_TOKENS
    if counting := {RESPONSES: "input_tokens", MESSAGES: "count_tokens"}.get(api):
        counted = site.post(f"{api}/{counting}", messages)["input_tokens"]
        assert counted == usage["input_tokens"] == len(site.jobs[-1].prompt)


@pytest.mark.parametrize("api", APIS)
def test_a_tools_picture_is_seen_or_else_not_even_sent(site, api):
    data = picture(6, 10 + APIS.index(api))
    messages = with_result(api, words("Here"), image(api, data))
    site.post(api, messages)
    assert f"tool\nHere[6x{10 + APIS.index(api)}]" in site.prompts[-1]
    site.post(api, messages, model="reader")
    assert "which you cannot see" in site.prompts[-1] and kept_seconds(site.reader, data) is None


def test_a_file_beside_a_result_is_the_tools_and_a_document_may_hold_blocks(site):
    messages = with_result(MESSAGES, words("Read."))
    blocks = {"type": "content", "content": [words("Inside"), image(MESSAGES, picture(2, 9))]}
    messages[-1]["content"] += [{"type": "document", "source": blocks}, words("Hurry")]
    site.post(MESSAGES, messages)
    prompt = site.prompts[-1].replace("<image>", "")
    assert "tool\nRead.\nInside[2x9]<|im_end|><|im_start|>user\nHurry" in prompt


@pytest.mark.parametrize("api", APIS)
def test_a_pdf_comes_inline_or_by_its_id(site, api):
    more = {"save_all": True, "append_images": [Image.new("RGB", (90, 30))]}
    pdf = picture(30, 60, "PDF", **more)
    file = site.client.files.create(file=("a.pdf", pdf), purpose="user_data")
    for part, pages in (
        (document(api, pdf), [1, 2]),
        (document(api, file_id=file.id, pages="2"), [2]),
    ):
        assert "usage" in site.post(api, user([part]))
        seen = [each.picture.name for each in site.jobs[-1].images]
        assert seen == [f"blob:{sha256(pdf)}#{page}" for page in pages]


def test_an_uploaded_picture_goes_to_any_queue_and_outlasts_its_file_in_a_response(site):
    client = site.client
    file = client.files.create(file=("a.png", picture(8, 3)), purpose="vision")
    assert client.files.list(purpose="vision").data == [file]
    with pytest.raises(openai.BadRequestError, match="with the purpose batch"):
        client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    asked = user([{"type": "input_image", "file_id": file.id}] * 2)
    first = client.responses.create(model="other", input=asked)
    client.files.delete(file.id)
    later = client.responses.create(model="other", input="And?", previous_response_id=first.id)
    assert first.output_text == later.output_text == "8x3 8x3"
    assert kept_seconds(site.other, picture(8, 3)) > 2 * DAY
    with pytest.raises(openai.NotFoundError, match=f'there is no file "{file.id}"'):
        client.responses.create(input=asked)


@pytest.mark.parametrize("api", APIS)
def test_what_is_refused(site, api):
    for part, model, cause in [
        (image(api, f"{site.address}/a.png"), "seer", "fetches no URL"),
        (image(api, "/tmp/a.png"), "seer", "opens no path"),
        (document(api, file_url=f"{site.address}/a.pdf"), "seer", "send the file's bytes"),
        (document(api), "seer", "give it a data: URL"),
        (image(api, f"blob:{'0' * 64}"), "seer", "send the file again"),
        (image(api, b"no picture"), "seer", "attachment 1: "),
        (image(api, picture(1, 1)), "reader", "reads only text"),
        ({"type": "input_audio"}, "seer", "only text, images and PDFs"),
    ]:
        error = site.post(api, user([part]), model=model)["error"]
        assert cause in error["message"] and error["type"] == "invalid_request_error"
    error = site.post(api, user([image(api, picture(1, 1))] * 257))["error"]
    assert "256 images and files" in error["message"]


def test_models_list_their_inputs(site):
    inputs = {model.id: model.inputs for model in site.client.models.list()}
    assert (inputs["seer"], inputs["reader"]) == (["text", "image"], ["text"])


@pytest.mark.parametrize("background", [False, True])
def test_a_stored_response_names_its_files_and_keeps_them_along_its_chain(site, background):
    api, data = site.client.responses, picture(11, 12 + background)
    asked = with_result(RESPONSES, image(RESPONSES, data)) + user([document(RESPONSES, data)])
    first = api.create(input=asked, background=background)
    assert holding(site.bus.redis, url(data)[-60:]) == []
    seen = wait_until(lambda: api.retrieve(first.id).output_text)
    assert seen == f"11x{12 + background} 11x{12 + background}"
    assert DAY < kept_seconds(site.bus, data) < DAY + 100

    site.bus.redis.zadd(site.bus.key("blobs"), {sha256(data): 1000 * (time.time() + 30)})
    second = api.create(input="Again", previous_response_id=first.id)
    assert second.output_text == seen and kept_seconds(site.bus, data) > DAY
    third = api.create(model="other", input="Again", previous_response_id=second.id)
    assert third.output_text == seen and kept_seconds(site.other, data) > 2 * DAY

    items = [item.to_dict() for item in api.input_items.list(first.id, order="asc")]
    name = f"blob:{sha256(data)}"
    assert items[2]["output"] == [image(RESPONSES, name)]
    assert items[3]["content"] == [{"type": "input_file", "file_data": name, "filename": "a.pdf"}]
    assert api.create(input=items).output_text == seen


def test_a_request_that_is_not_stored_keeps_its_files_only_briefly(site):
    data = picture(13, 2)
    asked = user([image(RESPONSES, data)])
    assert "usage" in site.post(RESPONSES, asked, store=False)
    assert "error" in site.post(RESPONSES, asked, model="reader")
    assert "input_tokens" in site.post(f"{RESPONSES}/input_tokens", asked)
    assert max(kept_seconds(site.bus, data), kept_seconds(site.reader, data)) <= 10


def test_a_full_redis_answers_but_keeps_no_files_for_a_day(site):
    redis, data = site.bus.redis, picture(14, 2)
    redis.config_set("maxmemory", int(redis.info("memory")["used_memory"] * 1.3))
    try:
        answer = site.client.responses.create(input=user([image(RESPONSES, data)]))
    finally:
        redis.config_set("maxmemory", 0)
    assert (answer.output_text, answer.store) == ("14x2", False)
    assert kept_seconds(site.bus, data) <= 10


def test_a_batch_takes_long_lines_and_a_bad_picture_fails_alone(site):
    file = site.client.files.create(file=("a.png", picture(5, 6)), purpose="vision")
    parts = {
        "long": image(CHAT, picture(1200, 1200, "BMP")),
        "bad": image(CHAT, b"no picture"),
        "by id": document(CHAT, file_id=file.id),
    }
    lines = [chat_line(name, [part], model="other") for name, part in parts.items()]
    batch = finished(site.client, submit_batch(site.client, lines))
    site.client.files.delete(file.id)
    answers = [line["response"]["body"] for line in results(site.client, batch.output_file_id)]
    assert [each["choices"][0]["message"]["content"] for each in answers] == ["1200x1200", "5x6"]
    [failed] = results(site.client, batch.error_file_id)
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("bad", 400)


@pytest.mark.extended
def test_the_largest_image_fits_a_body_of_unknown_length_and_a_batchs_line(site):
    data = picture(2640, 2640, "BMP").ljust(20 << 20)
    line = chat_line("a", [image(CHAT, data)])
    link = send(site.address, CHAT, iter([json.dumps(line["body"]).encode()]))
    assert json.load(link.getresponse())["choices"][0]["message"]["content"] == "2640x2640"
    link.close()
    assert finished(site.client, submit_batch(site.client, [line])).request_counts.completed == 1
    with pytest.raises(openai.APIStatusError, match="may have 20,971,520 bytes"):
        site.client.files.create(file=data + b"!", purpose="vision")


@pytest.mark.extended
def test_large_bodies_share_a_budget_even_without_a_length(site):
    start = b"%x\r\n%b\r\n" % (5 << 20, b" " * (5 << 20))
    large = json.dumps({"messages": user("Go")}).encode().ljust(5 << 20)
    with ExitStack() as stack:
        for _ in range(17):  # None of these bodies ends, and each counts as 32 MiB.
            link = send(site.address, CHAT, start, **{"Transfer-Encoding": "chunked"})
            stack.enter_context(closing(link))
        wait_until(lambda: fetch(site.address, CHAT, large).status == 429)
        assert "usage" in site.post(CHAT, user("Go"))
    wait_until(lambda: fetch(site.address, CHAT, large).status == 200)


@pytest.mark.extended
def test_a_background_response_begins_again_with_its_picture(server):
    bus, data = Bus(server.url), picture(15, 2)
    asked = user([words("slow down"), image(RESPONSES, data)])

    def old(settings):
        slow = scripted(lambda _: "a" * 9000, (model := seeing()(settings)).tokenizer)
        return replace(model, backend=slow.backend, digest="old")

    with gateway(bus=bus) as address, connect(address) as client:
        with thread_worker(server.url, *bus.flags, load=old):
            begun = client.responses.create(input=asked, background=True).id
            wait_until(lambda: bus.stored(begun))
            assert holding(bus.redis, url(data)[-60:]) == []
        with thread_worker(server.url, *bus.flags, load=seeing()):
            wait_until(lambda: not bus.redis.exists(bus.key("gateway:open-responses")))
        assert client.responses.retrieve(begun).output_text == "15x2"
