"""A model that sees, from the request to the reply, against transformers and PEFT."""

import base64
import json
import re
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import pytest

from llmbus import Client
from llmbus.backends.choose import load_model
from llmbus.engine.jobs import Job
from llmbus.execution import image_encoder
from tests.support import vision
from tests.support.actors import acting, tokenizer_for
from tests.support.adapters import lora, save_adapter
from tests.support.models import generate, load
from tests.support.seer import SizeInWords, seeing, sizes_in
from tests.support.vision import as_url, asks, assert_like_transformers, greedy, picture, saved
from tests.support.vision_grids import jobs_for
from tests.support.workers import thread_worker

WIDE, TALL, SQUARE = picture(130, 47), picture(31, 90, 1), picture(64, 64, 2)
FP32 = "--torch-dtype", "fp32", "--temperature", 0
CONVERSATIONS = [
    asks(WIDE, "What is this?"),
    asks("Compare ", TALL, " with ", SQUARE, picture(1, 1), "."),
    asks("No picture at all."),
    [*asks(picture(400, 3), "One?"), {"role": "assistant", "content": "Yes."}, *asks(WIDE, "Two?")],
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    processor = vision.save_idefics3(folder)
    return SimpleNamespace(folder=folder, processor=processor, model=vision.reference_model(folder))


def loading(into):
    return lambda settings: into.append(load_model(settings)) or into[0]


@pytest.fixture(scope="module")
def seer(server, tiny):
    with thread_worker(server.url, tiny.folder, *FP32, load=loading(models := [])) as bus:
        bus.images = models[0].backend.images
        yield bus


def tokens(reply):
    return [each["id"] for each in reply["logprobs"]]


def test_pictures_and_texts_in_one_batch_give_the_tokens_of_transformers(seer, tiny):
    replies = assert_like_transformers(seer, tiny.model, tiny.processor, CONVERSATIONS)
    assert [each["usage"].get("image_tokens") for each in replies] == [28, 108, None, 44]
    assert seer.ask(op="info")["info"]["inputs"] == ["text", "image"]


def test_the_torch_kernels_and_the_smallest_slices(start, tiny, monkeypatch):
    monkeypatch.setattr("llmbus.backends.native.vision.layers._SLICE_ON_CPU", 30_000)
    for kernels in "torch", "auto":
        bus = start(tiny.folder, *FP32, "--kernels", kernels, load=load_model)
        assert_like_transformers(bus, tiny.model, tiny.processor, CONVERSATIONS[:1])


def test_two_pictures_share_no_prefix_and_a_second_question_runs_no_tower(seer, tiny):
    one, other = picture(64, 64, 10), picture(64, 64, 11)
    before = seer.images.encoded
    first, second, again = (
        assert_like_transformers(seer, tiny.model, tiny.processor, [asks(image, words)])[0]["usage"]
        for image, words in [(one, "Why?"), (other, "Why?"), (one, "And where?")]
    )
    assert first["cached_tokens"] == second["cached_tokens"] == 0
    assert again["cached_tokens"] >= 48 and seer.images.encoded == before + 2


def test_a_history_keeps_its_pictures(seer, tiny):
    fields = {"logprobs": 0, "max_tokens": 4, "ignore_eos": True, "logit_bias": {"70": 50}}
    first = seer.ask(text="One?", images=[base64.b64encode(saved(TALL)).decode()], **fields)
    assert len(first["history"]) < 300
    turn = {"text": "Two?", "images": [as_url(WIDE)], "history": first["history"], "turns": 1}
    second = seer.ask(**turn, logprobs=0, max_tokens=4, ignore_eos=True)
    said = {"role": "assistant", "content": first["text"]}
    messages = [*asks(TALL, "One?"), said, *asks(WIDE, "Two?")]
    prompt, wanted, _ = vision.expected(tiny.model, tiny.processor, messages, 4)
    assert (seer.ask(op="tokenize", **turn)["tokens"], tokens(second)) == (prompt, wanted)
    assert seer.ask(text="", images=[as_url(WIDE)], max_tokens=1)["usage"]["image_tokens"] == 28


def test_a_typed_placeholder_is_text_and_names_no_picture(seer):
    history = seer.ask(text="One?", images=[as_url(TALL)], max_tokens=1)["history"]
    pasted = seer.ask(text=re.sub("blob:.", "blob:0", history), max_tokens=1)
    after = seer.ask(text="And?", history=pasted["history"], turns=1, max_tokens=1)
    assert "image_tokens" not in pasted["usage"] | after["usage"]
    reply = seer.ask(text="<image> and <image>", images=[as_url(SQUARE)], max_tokens=1)
    assert reply["usage"]["image_tokens"] == 40
    spoilt = seer.ask(text="Two?", history=history + "<image>", turns=1)
    assert "names no image" in spoilt["error"]["message"]


def test_schemas_choices_beams_and_tools_results(seer, tiny):
    messages = vision.on_the_wire(asks(SQUARE, "Which?"))
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    _, reply = seer.stream(messages=messages, json_schema=schema)
    jsonschema.validate(json.loads(reply["text"]), schema)

    _, (first,), (logprob,) = vision.expected(tiny.model, tiny.processor, asks(SQUARE, "Which?"), 1)
    [best] = seer.ask(messages=messages, num_beams=2, max_tokens=1, n=2)["outputs"][:1]
    assert best["beam_score"] == pytest.approx(logprob, abs=1e-3), first
    shares = [
        seer.ask(messages=vision.on_the_wire(asks(each, "Which?")), choices=["a", "b"])
        for each in (SQUARE, picture(64, 64, 3))
    ]
    assert seer.ask(messages=messages, score=["a"])["usage"]["image_tokens"] == 40
    assert shares[0]["probabilities"] != shares[1]["probabilities"]

    result = vision.on_the_wire(asks("Saved.", SQUARE))[0] | {"role": "tool"}
    looked = [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "Wait."}]
    assert seer.ask(messages=[*looked, result], max_tokens=1)["usage"]["image_tokens"] == 40


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("https://example.com/a.png", "fetches no URL"),
        ("/etc/a.png", "opens no path"),
        ("blob:" + "0" * 64, "has expired"),
        (base64.b64encode(saved(picture(99, 99, 5))[:900]).decode(), "damaged"),
    ],
    ids=["URL", "path", "blob", "cut short"],
)
def test_a_bad_picture_fails_alone(seer, source, problem):
    good = greedy(asks(SQUARE, "Fine?"), 2)
    bad, fine = seer.ask_all([{"text": "What?", "images": [source]}, good])
    assert (bad["error"]["code"], problem in bad["error"]["message"]) == ("bad_request", True), bad
    assert fine["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"image_url": {"url": base64.b64encode(b"a,b").decode()}}, "attachment 1: the file is"),
        ({"image_url": {"url": base64.b64encode(saved(TALL)[:20]).decode()}}, "damaged"),
        ({"image_url": {"url": "https://example.com/a.png"}}, "fetches no URL"),
        ({"file": {"file_id": "file-1"}}, "with file_data"),
        ({"input_audio": {"data": ""}}, "only content parts"),
    ],
    ids=["CSV", "damaged", "URL", "id", "audio"],
)
def test_a_file_that_cannot_be_read_is_refused_unless_a_tool_returned_it(seer, part, problem):
    parts = [{"type": next(iter(part)), **part}]
    assert problem in seer.ask(messages=[{"role": "user", "content": parts}])["error"]["message"]
    looked = [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "Wait."}]
    prompt = seer.ask(op="tokenize", messages=[*looked, {"role": "tool", "content": parts}])
    assert "which you cannot see" in prompt["text"]


def test_a_prompt_whose_one_uncached_row_is_a_pictures_waits_for_the_tower(tiny):
    model = load(tiny.folder)
    _, job = jobs_for(model, tiny, SQUARE, 1)
    whole = job([], 1)
    [image] = whole.images
    padding = [70] * (-image.positions[-1] % 16)
    moved = replace(image, positions=[at + len(padding) for at in image.positions])
    prompt = (padding + whole.prompt)[: moved.positions[-1] + 1]
    first = generate(model.backend, [Job(prompt, 2, images=[moved])])
    model.backend.images._embeddings.clear()
    assert generate(model.backend, [Job(prompt, 2, images=[moved])]) == first


def test_a_history_drops_turns_that_begin_with_a_picture(start):
    template = """\
{% for m in messages %}{{ m.role | capitalize }}:{% if m.content is string %} {{ m.content }}\
{% else %}{{ ' ' if m.content[0].type == 'text' }}{% for part in m.content %}\
{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"""
    model = acting(sizes_in, tokenizer_for(template, ["<image>"]), vision=SizeInWords())
    bus, turn = start("--max-context", 256, "--max-new-tokens", 32, load=model), {}
    for width in range(10, 18):
        reply = bus.ask(text="?" * 30, images=[as_url(picture(width, 5))], **turn)
        turn = {"history": reply["history"], "turns": reply["turns"]}
    assert reply["truncated"] and reply["text"].endswith("16x5 17x5")
    assert reply["history"].startswith("User:<image>")


def test_a_raw_turn_cannot_follow_a_picture(start):
    bus = start("--prompt-template", "raw", load=seeing())
    history = bus.ask(text="One?", images=[as_url(TALL)])["history"]
    assert "no place for a picture" in bus.ask(text="?", history=history)["error"]["message"]


def test_a_blob_must_be_what_its_name_says(seer):
    seer.redis.set(seer.key("blob:" + "1" * 64), saved(SQUARE))
    assert "another SHA-256" in seer.ask(text="?", images=["blob:" + "1" * 64])["error"]["message"]


def test_the_client_takes_paths_bytes_and_pillow_images(seer, tiny, tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(TALL))
    wanted = vision.expected(tiny.model, tiny.processor, asks(TALL, "Go"), 3)[1]
    fields = {"logprobs": 0, "max_tokens": 3, "ignore_eos": True}
    with Client(seer.url, queue=seer.queue) as client:
        for source in path, str(path), saved(TALL), TALL:
            assert [t.id for t in client.ask("Go", images=[source], **fields).logprobs] == wanted
        talk = client.conversation(max_tokens=1)
        talk.ask("One?", images=[TALL])
        talk.messages = json.loads(json.dumps(talk.messages))
        assert talk.ask("Two?", images=[WIDE]).usage.image_tokens == 28 + 28


def test_fewer_tokens_for_an_image_and_a_small_cache_of_embeddings(start, tiny, monkeypatch):
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", 1)
    flags = tiny.folder, *FP32, "--max-image-tokens", 23, "--max-context", 200
    bus = start(*flags, "--cache-memory", "200KiB", load=loading(models := []))
    sizes = {"size": {"longest_edge": 64}}
    many = [asks(picture(70, 70, seed), picture(70, 70, seed + 1), "?") for seed in range(6)]
    for messages, reply in zip(many, bus.ask_all([greedy(m, 20) for m in many]), strict=True):
        assert (
            tokens(reply) == vision.expected(tiny.model, tiny.processor, messages, 20, **sizes)[1]
        )
    assert len(models[0].backend.images._embeddings) <= 2


def test_an_adapter_changes_the_tower_as_it_does_in_peft(start, tiny, tmp_path):
    def trained(name, seed, **options):
        config = lora(task_type=None, **options)
        return save_adapter(tmp_path / name, vision.reference_model(tiny.folder), config, seed)

    models = {None: trained("usual", 1), "other": trained("other", 2), "base": tiny.model}
    trained("odd", 3, target_modules=["q_proj", "patch_embedding"])
    flags = "--adapter", tmp_path / "usual", "--adapter-dir", tmp_path
    bus, messages = start(tiny.folder, *FP32, *flags, load=load_model), asks(SQUARE, "?")
    for name, model in models.items():
        _, wanted, logprobs = vision.expected(model, tiny.processor, messages, 4)
        reply = bus.ask(greedy(messages, 4, adapter=name))
        assert tokens(reply) == wanted
        assert [t["logprob"] for t in reply["logprobs"]] == pytest.approx(logprobs, abs=1e-3)
    assert "patch_embedding" in bus.ask(greedy(messages, 1, adapter="odd"))["error"]["message"]
    assert "error" not in bus.ask(text="Text still works", adapter="odd", max_tokens=1)


def test_a_text_model_refuses_a_picture(start):
    error = start().ask(text="What?", images=[as_url(SQUARE)])["error"]
    assert (error["code"], "reads only text" in error["message"]) == ("unsupported", True)


def test_a_tower_that_cannot_run_is_named_at_start_up(tmp_path, caplog, start):
    vision.save_idefics3(tmp_path)
    (tmp_path / "processor_config.json").unlink()
    assert start(tmp_path, load=load_model).ask(op="info")["info"]["inputs"] == ["text"]
    assert "finds no preprocessor_config.json" in caplog.text and "for text only" in caplog.text


def test_the_tower_runs_on_the_gpu(gpu, tiny):
    model = load(tiny.folder, device=gpu, kernels="torch", cache_memory=4 << 20)
    wanted, job = jobs_for(model, tiny, TALL, 3)
    assert generate(model.backend, [job([], 3)]) == [wanted]


@pytest.mark.extended
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"]
)
def test_real_weights(server, name):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    strip = vision.lettered("TOTAL 42.50", 900, 200)  # Five tiles are quick.
    with thread_worker(server.url, name, *FP32) as bus:
        messages = asks(strip, "Convert this page to docling.")
        assert_like_transformers(bus, vision.reference_model(name), processor, [messages], 12, 5e-3)
