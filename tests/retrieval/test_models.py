"""Vectors, scores and labels, against sentence-transformers and transformers.

Those cut a long text, so the requests here ask for that.
"""

import json
from functools import partial

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from llmbus import RequestError
from llmbus.backends.native.encoders.encoder import FusedEncoder
from llmbus.engine.jobs import Job, Pooling
from llmbus.protocol import StartupError
from tests.support.encoders import (
    CLASSIFIER,
    CROSS_ENCODER,
    MINILM,
    TEXTS,
    assert_within,
    by_label,
    reference_logits,
    reference_vectors,
    save_encoder,
)
from tests.support.models import load, run_jobs

extended = partial(pytest.param, marks=pytest.mark.extended)
FAMILIES = "bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"
PAIRS = [(TEXTS[0], text) for text in TEXTS] + [(TEXTS[4], TEXTS[1]), (TEXTS[4], TEXTS[4])]


def with_modules(folder, base, *later, **options):
    text_only = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    first = modules.Transformer(
        base, modality_config=text_only, module_output_name="token_embeddings"
    )
    SentenceTransformer(modules=[first, *later], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.mark.parametrize(
    "model",
    [MINILM, extended("sentence-transformers/all-mpnet-base-v2"), extended("intfloat/e5-small-v2")],
)
def test_real_embedders_in_fp32_and_in_8_bits(serving, model):
    expected = reference_vectors(model, TEXTS)
    with serving(model) as client:
        assert client.info()["path"].startswith("fused/")
        assert_within(client.embed(TEXTS, truncate=True).embeddings, expected)
    with serving(model, "--bits", 8) as client:
        assert client.info()["dtype"].startswith("Q8")
        found = client.embed(TEXTS, truncate=True).embeddings
        assert (torch.tensor(found) * expected).sum(1).min() >= 0.99
        assert [client.embed(text).embeddings[0] for text in TEXTS[:4]] == found[:4]


def test_a_real_cross_encoder(reranker):
    query, documents = "What causes tides?", ["Yeast.", *TEXTS]
    logits = reference_logits(CROSS_ENCODER, [(query, each) for each in documents])[:, 0]
    for normalize, expected in (None, logits.sigmoid()), (False, logits):
        ranking = reranker.rerank(query, documents, truncate=True, normalize=normalize).ranking
        assert [each.index for each in ranking] == logits.argsort(descending=True).tolist()
        assert_within([each.score for each in ranking], expected.sort(descending=True).values)
    best = reranker.rerank(query, documents, truncate=True, top_n=1).ranking
    assert [each.index for each in best] == [1]


@pytest.mark.extended
def test_a_real_classifier(serving):
    texts = ["I love it", "A dull, lifeless film.", *TEXTS]
    with serving(CLASSIFIER) as client:
        labels = client.classify(texts, truncate=True).labels
        assert [found[0].label for found in labels[:2]] == ["POSITIVE", "NEGATIVE"]
        assert_within(by_label(labels), reference_logits(CLASSIFIER, texts).softmax(1))
        assert client.classify(texts[0], top_n=1).labels == [labels[0][:1]]
        with pytest.raises(RequestError, match=r"cannot rerank; it can classify\."):
            client.rerank("a", ["b"])


@pytest.mark.parametrize(
    ("family", "path", "fields"),
    [
        ("bert", "fused", {}),
        *[extended(family, "fused", {}) for family in FAMILIES[1:]],
        extended("bert", "fused", {"hidden_act": "gelu_new"}),
        (
            "modernbert",
            "fused",
            {"norm_bias": True, "mlp_bias": True, "classifier_pooling": "mean"},
        ),
        ("bert", "own forward", {"a_field_from_the_future": 1}),
        extended("roberta", "own forward", {"hidden_act": "relu"}),
        extended("electra", "own forward", {}),
        extended("qwen3", "own forward", {}),
        ("gpt2", "own forward", {"bos_token_id": 0, "eos_token_id": 2}),
    ],
)
def test_tiny_classifiers(serving, tmp_path, family, path, fields):
    folder, texts = save_encoder(tmp_path, family, labels=3, **fields), [*TEXTS, *PAIRS]
    with serving(folder) as client:
        assert client.info()["path"].startswith(path)
        found = client.classify(texts, truncate=True, normalize=False).labels
    assert_within(by_label(found), reference_logits(folder, texts))


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *[(family, "auto") for family in FAMILIES],
        *[extended(family, "torch") for family in FAMILIES[:-1]],
        (FAMILIES[-1], "torch"),
    ],
)
def test_a_bare_encoder_is_pooled_by_its_mean(serving, tmp_path, family, kernels):
    folder = save_encoder(tmp_path, family)
    with serving(folder, "--kernels", kernels) as client:
        assert client.info()["path"].startswith("fused/")
        assert_within(
            client.embed(TEXTS, truncate=True).embeddings, reference_vectors(folder, TEXTS)
        )


@pytest.mark.parametrize(
    ("problem", "activation"),
    [("multi_label_classification", torch.sigmoid), ("regression", lambda logits: logits)],
)
def test_the_config_chooses_the_activation(serving, tmp_path, problem, activation):
    folder = save_encoder(tmp_path, "bert", labels=3, problem_type=problem)
    with serving(folder) as client:
        found = by_label(client.classify(TEXTS, truncate=True).labels)
    assert_within(found, activation(reference_logits(folder, TEXTS)))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_the_checkpoints_own_modules_and_prompts(serving, tmp_path, include_prompt):
    modes = modules.Pooling.POOLING_MODES[::-1]
    folder = with_modules(
        tmp_path / "all",
        save_encoder(tmp_path / "base", "bert"),
        modules.Pooling(48, modes, include_prompt),
        modules.Dense(48 * len(modes), 20),
        modules.Dropout(),
        modules.LayerNorm(20),
        modules.Dense(20, 16, False, torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
        prompts={"query": "query: ", "passage": "<|im_end|>passage: "},
        default_prompt_name="query",
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 99, "do_lower_case": true}'
    )
    with serving(folder) as client:
        for name in None, "passage":
            expected = reference_vectors(folder, TEXTS, prompt_name=name)
            assert_within(client.embed(TEXTS, truncate=True, prompt_name=name).embeddings, expected)
        with pytest.raises(RequestError, match=r'no prompt "code"; it has .*passage'):
            client.embed("a", prompt_name="code")


@pytest.mark.parametrize(
    ("family", "mode", "path"),
    [("qwen3", "lasttoken", "fused"), ("qwen3", "mean", "own"), extended("t5", "mean", "own")],
)
def test_other_architectures_embed(serving, tmp_path, family, mode, path):
    base = save_encoder(tmp_path / "base", family, max_position_embeddings=1000)
    folder = with_modules(tmp_path / "all", base, modules.Pooling(48, mode), modules.Normalize())
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 900}')  # of several steps
    with serving(folder) as client:
        assert client.info()["path"].startswith(path)
        expected = reference_vectors(folder, TEXTS)
        for _ in "afresh", "from any cached prefix":
            assert_within(client.embed(TEXTS, truncate=True).embeddings, expected)


def test_the_task_flag_overrides_the_checkpoint(serving, tiny, tmp_path):
    with serving(tiny, "--task", "embed") as client:
        assert len(client.embed("Hello").embeddings[0]) == 48
        with pytest.raises(RequestError, match=r"input\[1\] has no tokens"):
            client.embed(["Hello", ""])
    with pytest.raises(StartupError, match="takes no GGUF file"):
        load(tmp_path / "model.gguf", task="embed")


def test_what_cannot_be_served_is_refused_at_the_start(tmp_path):
    folder = with_modules(tmp_path / "all", save_encoder(tmp_path, "bert"), modules.Pooling(48))
    listed = json.loads((folder / "modules.json").read_text())
    for flags, problem in [
        ({"max_context": 201}, "at most 200"),
        ({"adapter": ("some",)}, "merge the adapter"),
        ({"kernels": "triton"}, "no encoder"),
    ]:
        with pytest.raises(StartupError, match=problem):
            load(folder, **flags)
    for changed, problem in [
        ([listed[0]], "needs a Transformer, then a Pooling"),
        ([listed[0], listed[1] | {"path": "../elsewhere"}], "cannot run its module"),
        ([listed[0], listed[1] | {"path": "absent"}], "copy its folders too"),
        ([*listed, {"type": "os.system"}], "cannot run its module os.system"),
        ([*listed, {"type": "sentence_transformers.models.LSTM"}], "cannot run its module LSTM"),
        ({}, "modules.json cannot be read"),
    ]:
        (folder / "modules.json").write_text(json.dumps(changed))
        with pytest.raises(StartupError, match=problem):
            load(folder)


@pytest.mark.parametrize("family", ["mpnet", "modernbert"])
def test_an_encoder_on_a_gpu(gpu, tmp_path, family):
    folder = save_encoder(tmp_path, family)
    on_cpu, on_gpu = (load(folder, device=device) for device in ("cpu", gpu))
    assert on_gpu.facts["device"] == gpu
    assert_within(vectors(on_gpu, TEXTS[:2]), torch.tensor(vectors(on_cpu, TEXTS[:2])))


def job_of(model, text, **fields):
    ids, types = model.frames.single.around([model.tokenizer.encode(text)])
    return Job(ids, 1, pooling=Pooling([len(ids)], types), **fields)


def vectors(model, texts):
    outputs = run_jobs(model.backend, [job_of(model, text) for text in texts])
    return [list(memoryview(output.vectors[0]).cast("f")) for [output] in outputs]


def test_requests_share_a_step_and_a_small_one_overtakes_a_large_one(tmp_path):
    model = load(save_encoder(tmp_path, "bert"))
    for _ in range(200):
        model.backend.add(job_of(model, "a" * 30, request="large"))
    assert 1 < len(model.backend.step()) < 20
    model.backend.add(job_of(model, "small", request="small"))
    assert {output.job.request for output in model.backend.step()} == {"small", "large"}
    model.backend.add(urgent := job_of(model, "urgent", priority=1))
    assert model.backend.step()[0].job is urgent


def test_a_step_that_runs_out_of_memory_is_tried_again(tmp_path, monkeypatch):
    model = load(save_encoder(tmp_path, "bert"))
    expected, read = vectors(model, TEXTS[:4]), FusedEncoder.read

    def one_at_a_time(self, batch, poolings):
        if len(batch.spans) > 1:
            raise MemoryError
        return read(self, batch, poolings)

    monkeypatch.setattr(FusedEncoder, "read", one_at_a_time)
    assert vectors(model, TEXTS[:4]) == expected


def test_a_long_text_takes_turns_on_a_decoder(tiny):
    model = load(tiny, task="embed")
    model.backend.add(job_of(model, "a" * 3000))
    assert model.backend.step() == []
    model.backend.add(short := job_of(model, "short"))
    assert [output.job for _ in range(2) for output in model.backend.step()] == [short]


def test_a_text_that_the_model_refuses_fails_alone(serving, tmp_path):
    with serving(save_encoder(tmp_path, "electra", labels=2, type_vocab_size=1)) as client:
        with pytest.raises(RequestError, match="the model refuses a text"):
            client.classify([("a pair has", "two token types")])
        assert client.classify("one has one").labels
