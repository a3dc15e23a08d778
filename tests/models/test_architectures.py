"""Models outside the Llama family, against `generate`."""

import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from llmbus.engine.jobs import Job
from llmbus.protocol import StartupError
from tests.support.adapters import assert_matches, tokens_of
from tests.support.models import (
    DEVICE,
    generate,
    load,
    reference,
    reference_greedy,
    run_jobs,
    save_tiny,
    tiny_tokenizer,
)
from tests.support.workers import thread_worker

T5 = "google/flan-t5-small"
WINDOW = {"sliding_window": 12, "head_dim": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], **WINDOW}
CAPPED = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}
PAGED = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": MIXED | CAPPED | {"query_pre_attn_scalar": 4},
    "phi": {"partial_rotary_factor": 0.5},
    "starcoder2": {"sliding_window": 12},
    "mixtral": {"num_local_experts": 4},
}
OWN_CACHE = {
    "mamba": {},
    "bloom": {},  # its positions are a bias in the attention
    "lfm2": {"layer_types": ["conv", "full_attention"], "novel": 1},  # which rules out fusing it
    "gpt_oss": MIXED | {"num_local_experts": 4, "swiglu_limit": 0.5},  # Its sinks cannot be paged.
}
FIRST_TIER = {"gpt2", "gemma2", "mamba", "bloom"}


def eager(folder):
    """Only eager attention applies Gemma 2's soft cap."""
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.mark.parametrize(
    "family",
    [
        name if name in FIRST_TIER else pytest.param(name, marks=pytest.mark.extended)
        for name in PAGED | OWN_CACHE
    ],
)
def test_agrees_with_generate(family, tmp_path):
    folder = save_tiny(tmp_path, family, **(PAGED | OWN_CACHE)[family])
    model, expected = load(folder), eager(folder)
    assert model.facts["path"] == ("paged" if family in PAGED else "own cache")
    prompts = [tokens_of(length) for length in (1, 9, 50)]
    wanted = [reference_greedy(expected, prompt, 20) for prompt in prompts]
    assert generate(model.backend, [Job(prompt, 20) for prompt in prompts]) == wanted
    assert_matches(model, None, expected, tokens_of(420))  # more than one step's worth

    [again] = run_jobs(model.backend, [Job(prompts[2], 20)])
    assert [token for output in again for token in output.tokens] == wanted[2]
    assert again[0].cached_tokens == (48 if family in PAGED else 0)


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_requests_that_outgrow_the_cache_are_resumed(family, tmp_path):
    folder = save_tiny(tmp_path, family)
    model = load(folder, cache_memory=5 * 16 * 768)  # five pages, and each request needs three
    assert model.context == 80
    prompts = [tokens_of(10, seed) for seed in range(3)]
    wanted = [reference_greedy(reference(folder), prompt, 35) for prompt in prompts]
    assert generate(model.backend, [Job(prompt, 35) for prompt in prompts]) == wanted


def test_a_rope_that_changes_as_the_text_grows(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
    options = {"original_max_position_embeddings": 16, "novel": 1}
    folder = save_tiny(tmp_path, "phi3", rope_parameters=rope, **options)
    assert load(folder, max_context=16).facts["path"] == "paged"
    tokens = tokens_of(10)
    [reply] = generate(load(folder).backend, [Job(list(tokens), 14)])
    for _ in reply:
        tokens.append(int(reference(folder)(torch.tensor([tokens])).logits[0, -1].argmax()))
    assert reply == tokens[10:]


def test_a_model_that_paged_attention_would_get_wrong_keeps_its_own_cache(
    tmp_path, monkeypatch, caplog
):
    forward = transformers.GPT2Model.forward

    def ignoring_positions(self, *args, position_ids=None, **options):
        return forward(self, *args, **options)

    monkeypatch.setattr(transformers.GPT2Model, "forward", ignoring_positions)
    folder = save_tiny(tmp_path, "gpt2")
    with caplog.at_level(logging.INFO, "llmbus"):
        model = load(folder)
    assert "own cache, because paged attention changes its results" in caplog.text
    assert_matches(model, None, reference(folder))


@pytest.mark.extended
def test_distilgpt2():
    name = "distilbert/distilgpt2"
    model = load(name)
    assert (model.facts["path"], model.context) == ("paged", 1024)
    prompts = [model.tokenizer.encode(text) for text in ("Once upon a time", "Redis is")]
    wanted = [reference_greedy(reference.__wrapped__(name), prompt, 12) for prompt in prompts]
    assert generate(model.backend, [Job(prompt, 12) for prompt in prompts]) == wanted


def test_bart_starts_its_reply_as_generate_does(tmp_path):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
    torch.manual_seed(0)
    bart = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=259, **sizes)
    ).eval()
    bart.generation_config.update(forced_bos_token_id=0, forced_eos_token_id=None)
    bart.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    prompt = tokens_of(9)
    wanted = bart.generate(torch.tensor([prompt]), max_new_tokens=11, eos_token_id=[-1])[0, 2:]
    assert generate(load(tmp_path).backend, [Job(prompt, 10)]) == [wanted.tolist()]


@pytest.mark.extended
class TestFlanT5ThroughRedis:
    QUESTION = "translate English to German: The house is wonderful and the garden is large."

    @pytest.fixture(scope="class")
    @classmethod
    def bus(cls, server):
        flags = [T5, "--torch-dtype", "fp32", "--device", DEVICE, "--max-new-tokens", 24]
        with thread_worker(server.url, *flags, "--temperature", 0) as bus:
            yield bus

    @pytest.fixture(scope="class")
    @classmethod
    def t5(cls):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(T5)

    def answer(self, t5, text, **options):
        model, tokenizer = t5
        ids = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=24, **options)
        return tokenizer.decode(ids[0], skip_special_tokens=True)

    def test_greedy_replies(self, bus, t5):
        texts = [self.QUESTION, "What colour is the sky?"]
        replies = bus.ask_all([{"text": text} for text in texts])
        assert [reply["text"] for reply in replies] == [self.answer(t5, text) for text in texts]

    def test_beams(self, bus, t5):
        reply = bus.ask(text=self.QUESTION, num_beams=2)
        assert reply["text"] == self.answer(t5, self.QUESTION, num_beams=2)

    def test_a_stop_word_ends_a_stream(self, bus, t5):
        whole = self.answer(t5, self.QUESTION)
        _, reply = bus.stream(text=self.QUESTION, stop=[" und"])
        assert " und" in whole
        assert reply["text"] == whole.partition(" und")[0]

    def test_sampling_follows_its_seed(self, bus):
        request = {"text": "Write a story.", "temperature": 1.0, "top_p": 1, "max_new_tokens": 8}
        first, again, other = bus.ask_all([request | {"seed": seed} for seed in (7, 7, 8)])
        assert first["text"] == again["text"] != other["text"]

    def test_scores(self, bus, t5):
        model, tokenizer = t5
        text, choices = "Is the sky blue? Answer yes or no.", ["yes", "no, it is green"]
        for choice, score in zip(choices, bus.ask(text=text, score=choices)["scores"], strict=True):
            labels = tokenizer(choice, add_special_tokens=False, return_tensors="pt").input_ids
            loss = model(**tokenizer(text, return_tensors="pt"), labels=labels).loss
            assert score["logprob"] == pytest.approx(-loss.item() * labels.numel(), abs=1e-3)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Saves the model of `remote_model.py`, with its code. Returns the folder and the model."""
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    from tests.support.remote_model import EchoConfig, EchoModel

    def save(**options):
        folder = tmp_path / "echo"
        classes = {"AutoConfig": "echo.EchoConfig", "AutoModelForCausalLM": "echo.EchoModel"}
        torch.manual_seed(0)
        model = EchoModel(EchoConfig(auto_map=classes, **options)).eval()
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        shutil.copy(Path(__file__).parents[1] / "support/remote_model.py", folder / "echo.py")
        return folder, model

    return save


@pytest.mark.parametrize("broken_cache", [False, True])
def test_remote_code(remote, broken_cache, caplog):
    folder, expected = remote(broken_cache=broken_cache)
    with pytest.raises(StartupError, match="pass --trust-remote-code"):
        load(folder)
    model = load(folder, trust_remote_code=True)
    assert model.facts["path"] == "own cache"
    assert ("no usable cache" in caplog.text) == broken_cache
    prompts = [tokens_of(3), tokens_of(20)]
    wanted = [reference_greedy(expected, prompt, 12) for prompt in prompts]
    assert generate(model.backend, [Job(prompt, 12) for prompt in prompts]) == wanted
