"""The three ops on the wire, and through the client, the gateway and `llmbus batch`."""

import base64
import csv
import json
import runpy
import signal
import struct
import sys

import jsonschema
import openai
import pytest
import torch

from llmbus import Client, RequestError
from tests.support.commands import examples, gateway, llmbus
from tests.support.encoders import CROSS_ENCODER, MINILM, TEXTS, assert_within, save_encoder
from tests.support.servers import wait_until
from tests.support.web import connect, fetch, finished, results, submit_batch
from tests.support.workers import ROOT, Bus, ProcessWorker

LONG = TEXTS[4]


def test_both_transports_give_the_same_vectors_whatever_the_neighbours(embedder):
    bus, request = embedder.bus, {"op": "embed", "input": TEXTS, "truncate": True}
    reply = bus.ask(request)
    assert (reply["text"], reply["finish_reason"], reply["model"]) == ("", "stop", MINILM)
    assert "history" not in reply
    singles = bus.ask_all(request | {"input": text} for text in TEXTS)
    assert [each["embeddings"][0] for each in singles] == reply["embeddings"]
    assert (
        sum(each["usage"]["prompt_tokens"] for each in singles) == reply["usage"]["prompt_tokens"]
    )
    with Client(bus.url, channels=(bus.channel_in, bus.channel_out)) as client:
        assert client.embed(TEXTS, truncate=True).embeddings == reply["embeddings"]


def test_dimensions_normalising_and_base64(embedder):
    [whole] = embedder.embed("Hello", normalize=False).embeddings
    assert torch.tensor(whole).norm() > 2
    short = embedder.embed("Hello", dimensions=8).embeddings
    assert_within(short, torch.nn.functional.normalize(torch.tensor([whole[:8]])), 1e-6)
    [spelled] = embedder.embed("Hello", dimensions=8, encoding_format="base64").embeddings
    assert [list(struct.unpack("<8f", base64.b64decode(spelled)))] == short


def test_long_texts_are_cut_and_reported_or_refused(embedder):
    words = [("tide", "moon", "sea", "rock", "sand")[n % 7 % 5] for n in range(300)]
    kept = {True: words[:254], "oldest": words[46:], "middle": words[:127] + words[173:]}
    for how, part in kept.items():
        reply = embedder.embed([" ".join(part), " ".join(words)], truncate=how)
        assert (reply.truncated, reply.truncated_inputs) == (46, [1])
        assert reply.embeddings[0] == reply.embeddings[1]
    for how in None, "error", False, "False":
        with pytest.raises(RequestError, match=r"input\[1\] makes 302 tokens, and .* reads 256"):
            embedder.embed(["Hi", " ".join(words)], truncate=how)
    huge = embedder.embed(" ".join(words * 2000), truncate=True)
    assert huge.embeddings == embedder.embed(" ".join(words), truncate=True).embeddings


def test_a_rerankers_query_is_cut_only_on_request(reranker):
    long, short = "the tide and the moon " * 120, "Why is there a tide?"
    with pytest.raises(RequestError, match=r"^documents\[1\] makes 609 tokens.*truncate"):
        reranker.rerank(short, [short, long])
    assert reranker.rerank(short, [short, long], truncate="documents").truncated_inputs == [1]
    for how in None, "documents":
        with pytest.raises(RequestError, match=r"^the query, with documents\[0\], makes 609"):
            reranker.rerank(long, [short], truncate=how)
    assert reranker.rerank(long, [short], truncate=True).truncated_inputs == [0]


def test_a_control_token_in_a_text_stays_text(embedder):
    typed, spelled_out = embedder.embed(["a [SEP] b", "a [ SEP ] b"]).embeddings
    assert typed == spelled_out


@pytest.mark.parametrize(
    ("fields", "code", "problem"),
    [
        ({"text": "Hi"}, "bad_request", 'embed needs input. A valid message is {"op": "embed"'),
        ({"input": []}, "bad_request", "a list of 1 to 8,192 items"),
        ({"input": ["a", None]}, "bad_request", "input[1]"),
        ({"input": [["a", "b"]]}, "bad_request", "not pairs"),
        ({"input": "a", "temperature": 0}, "bad_request", "no use for temperature"),
        ({"input": "a", "top_n": 1}, "bad_request", "no use for top_n"),
        ({"input": "a", "dimensions": 385}, "bad_request", "at most 384"),
        ({"input": "a", "prompt_name": "query"}, "bad_request", "it has none"),
        ({"input": "a", "adapter": "mine"}, "unsupported", "no adapters"),
        ({"input": ["a"] * 8000}, "too_large", '"encoding_format": "base64"'),
        ({"op": None, "text": "Hi"}, "unsupported", "cannot generate; it can embed."),
        ({"op": "classify", "input": "a"}, "unsupported", "cannot classify; it can embed."),
        ({"op": "rerank", "query": "a"}, "bad_request", "rerank needs documents"),
    ],
)
def test_refusals(embedder, fields, code, problem):
    [reply] = embedder.bus.ask_all([{"op": "embed"} | fields])
    assert reply["error"]["code"] == code
    assert problem in reply["error"]["message"]


def test_a_language_model_names_what_it_can_do_and_still_ignores_these_fields(start):
    bus = start()
    refused = bus.ask(op="embed", input="a")["error"]
    assert refused["code"] == "unsupported"
    assert "cannot embed; it can generate, score, tokenize." in refused["message"]
    reply = bus.ask(text="say hi", query={"of": "the sender's own"}, documents=7)
    assert (reply["text"], len(reply["warnings"])) == ("hi", 2)


def test_cancel_timeout_and_a_small_request_beside_a_large_one(embedder):
    bus = embedder.bus
    large = bus.submit(op="embed", input=[LONG] * 1000, truncate=True)
    late = bus.submit(op="embed", input=[LONG] * 100, truncate=True, timeout=0.2, priority=-1)
    assert bus.result(late)["error"]["code"] == "timeout"
    assert len(embedder.embed("Hi").embeddings) == 1
    embedder.cancel(large)
    reply = bus.result(large)
    assert (reply["finish_reason"], "embeddings" in reply) == ("cancelled", False)


# A worker that stalls in the middle of its first request, so that it cannot finish before it dies.
STALLING = """
import itertools, threading
from llmbus.backends.pooling.backend import PoolingBackend
from llmbus.cli import main

step, steps = PoolingBackend.step, itertools.count()

def stalling_step(self):
    if next(steps) == 5:
        print("stalled", flush=True)
        threading.Event().wait()
    return step(self)

PoolingBackend.step = stalling_step
exit(main())
"""


@pytest.mark.extended
def test_another_worker_takes_over(server, serving, tmp_path):
    folder, texts, bus = save_encoder(tmp_path, "bert"), [LONG[:140]] * 200, Bus(server.url)
    command = sys.executable, "-c", STALLING, "serve"
    with ProcessWorker(folder, *bus.flags, "--lease", 1, command=command) as first:
        first.ready()
        name = bus.submit(op="embed", input=texts)
        wait_until(lambda: "stalled" in first.log and bus.redis.keys(bus.key("job:*")))
        first.process.send_signal(signal.SIGKILL)
    assert not bus.stored(name)
    with serving(folder, "--queue", bus.queue) as client:
        assert bus.result(name)["embeddings"] == client.embed(texts[0]).embeddings * len(texts)
    assert len(bus.stored(name)) == 1


def test_the_gateway(embedder, reranker, start):
    queues = [
        flag for bus in (start(), embedder.bus, reranker.bus) for flag in ("--queue", bus.queue)
    ]
    expected = embedder.embed(TEXTS, truncate=True)
    with gateway(*queues, bus=embedder.bus) as address, connect(address) as client:
        for options in {"model": MINILM}, {"model": "embeddings", "encoding_format": "float"}:
            answer = client.embeddings.create(input=TEXTS, extra_body={"truncate": True}, **options)
            assert [each.embedding for each in answer.data] == expected.embeddings
            assert (answer.model, answer.truncated_inputs) == (MINILM, [4])
            assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
        [short] = client.embeddings.create(input="a", model=MINILM, dimensions=5).data
        assert len(short.embedding) == 5
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(input=[[9906, 1917]], model=MINILM)
        with pytest.raises(openai.BadRequestError, match="it can rerank, classify"):
            client.embeddings.create(input="a", model="reranker")

        asked = {"query": "What causes tides?", "documents": ["Yeast.", {"text": TEXTS[0]}]}
        answer = fetch(address, "/v1/rerank", asked | {"top_n": 1, "return_documents": True})
        [best] = reranker.rerank(asked["query"], [TEXTS[0]]).ranking
        result = {"index": 1, "relevance_score": best.score, "document": {"text": TEXTS[0]}}
        assert json.loads(answer.text)["results"] == [result]
        assert fetch(address, "/v1/rerank", asked | {"documents": [{"title": "a"}]}).status == 400


def test_batch(embedder, reranker, tmp_path):
    (source := tmp_path / "in.csv").write_text(f'q,text\nTides?,"{TEXTS[0]}"\nBread?,Yeast.\n')

    def rows(client, *flags):
        done = llmbus(
            "batch", source, "-o", tmp_path / "o.csv", "--overwrite", *flags, bus=client.bus
        )
        assert done.returncode == 0, done.stderr
        return list(csv.DictReader((tmp_path / "o.csv").read_text("utf-8-sig").splitlines()))

    found = [
        json.loads(row["embedding"]) for row in rows(embedder, "--op", "embed", "--format", "csv")
    ]
    assert found == embedder.embed([TEXTS[0], "Yeast."]).embeddings
    _, row = rows(reranker, "--op", "rerank", "--query", "{q}")
    assert float(row["score"]) == reranker.rerank("Bread?", ["Yeast."]).ranking[0].score
    _, row = rows(reranker, "--op", "classify")
    [[label]] = reranker.classify("Yeast.").labels
    assert (row["label"], float(row["probability"])) == (label.label, label.score)
    assert "pass --op embed" in llmbus("batch", source, bus=embedder.bus).stderr
    done = llmbus(
        "batch", "-", "--op", "embed", stdin='{"input": "a", "dimensions": 3}', bus=embedder.bus
    )
    assert json.loads(done.stdout)["embeddings"] == embedder.embed("a", dimensions=3).embeddings


def test_the_pages_requests(embedder, reranker):
    schema = json.loads((ROOT / "docs/protocol.schema.json").read_text())["$defs"]
    for request in map(json.loads, examples("retrieval.md", "json request")):
        reply = (embedder if request["op"] == "embed" else reranker).bus.ask(request)
        assert reply.keys().isdisjoint({"error", "warnings"})
        for name, message in ("Request", request), ("Reply", reply):
            jsonschema.validate(message, {"$ref": f"#/$defs/{name}", "$defs": schema})


def test_the_example_pipeline(embedder, reranker, smol, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("LLMBUS_REDIS_URL", smol.url)
    monkeypatch.setenv("LLMBUS_QUEUE", smol.queue)
    text = (ROOT / "examples/retrieve_and_answer.py").read_text()
    for model, queue in (MINILM, "embeddings"), (CROSS_ENCODER, "reranker"):
        text = text.replace(f'"{model.partition("/")[2]}"', f'"{queue}"')
    (tmp_path / "example.py").write_text(text)
    example = runpy.run_path(tmp_path / "example.py")
    source, answer = capsys.readouterr().out.split("\n", 1)
    assert source.endswith(example["NOTES"][2])
    assert "shed" in answer


@pytest.mark.extended
def test_the_batch_api_embeds(embedder):
    bodies = ({"input": text, "truncate": True} for text in TEXTS)
    lines = [{"custom_id": str(n), "body": body} for n, body in enumerate(bodies)]
    with gateway(bus=embedder.bus) as address, connect(address) as client:
        batch = finished(client, submit_batch(client, lines, "/v1/embeddings"))
        found = [
            each["response"]["body"]["data"][0] for each in results(client, batch.output_file_id)
        ]
    assert [each["embedding"] for each in found] == embedder.embed(TEXTS, truncate=True).embeddings
