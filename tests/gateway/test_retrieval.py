"""Embeddings and reranking, on tiny random models."""

import json

import pytest

from tests.support.commands import EAGER, doomed_gateway, gateway
from tests.support.encoders import save_encoder
from tests.support.web import connect, end_lease, fetch, finished, results, submit_batch, under_way
from tests.support.workers import Bus, thread_worker

LONG = "tide " * 400


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two that embed, with other weights, and one that reranks."""
    kinds = {}, {"num_hidden_layers": 2}, {"labels": 1}
    return [save_encoder(tmp_path_factory.mktemp("bert"), "bert", **kind) for kind in kinds]


def test_only_a_rerankers_documents_are_cut_unasked(server, models):
    def post(api, **body):
        answer = json.loads(fetch(address, f"/v1/{api}", body).text)
        return answer["error"]["code"] if "error" in answer else answer["truncated_inputs"]

    with (
        thread_worker(server.url, models[0]) as embedder,
        thread_worker(server.url, models[2]) as reranker,
        gateway("--queue", embedder.queue, "--queue", reranker.queue, bus=embedder) as address,
    ):
        assert post("embeddings", input=["a", LONG]) == "context_length_exceeded"
        assert post("embeddings", input=["a", LONG], truncate=True) == [1]
        assert post("rerank", query="a", documents=["b", LONG]) == [1]
        for path in "/v2/rerank", "/rerank":
            ranked = fetch(address, path, {"query": "a", "documents": ["b", "c"]})
            assert len(json.loads(ranked.text)["results"]) == 2
        assert post("rerank", query=LONG, documents=["b"]) == "context_length_exceeded"
        refused = post("rerank", query="a", documents=[LONG], truncate=False)
        assert refused == "context_length_exceeded"


@pytest.mark.extended
def test_a_batch_has_one_vector_space_across_a_takeover(server, models):
    bus = Bus(server.url)
    flags = *bus.flags, "--served-model-name", "embedder"
    lines = [{"custom_id": str(n), "body": {"input": "cat"}} for n in range(10_000)]
    with (
        thread_worker(server.url, models[0], *flags),
        doomed_gateway(bus=bus, command=EAGER) as first,
        connect(first.address) as client,
    ):
        under_way(client, batch := submit_batch(client, lines, "/v1/embeddings"))
    bus.redis.delete(*bus.redis.keys(bus.key("reply:*")), bus.key("requests"))
    end_lease(bus, batch)
    with (
        thread_worker(server.url, models[1], *flags),
        gateway(bus=bus) as address,
        connect(address) as client,
    ):
        batch = finished(client, batch)
        bodies = [line["response"]["body"] for line in results(client, batch.output_file_id)]
    assert (batch.status, "model was replaced" in batch.errors.data[0].message) == ("failed", True)
    assert len({(body["vector_space"], *body["data"][0]["embedding"]) for body in bodies}) == 1
    assert batch.request_counts.completed + batch.request_counts.failed == len(lines)
