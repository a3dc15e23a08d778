"""Beams fork from each other on every path: few rows are computed, and the results stay right."""

from functools import partial

import pytest
import torch
import transformers

from llmbus.engine.jobs import Job
from tests.support.adapters import tokens_of
from tests.support.families import TEXT_MODELS, save_family
from tests.support.models import (
    generate,
    load,
    reference,
    reference_greedy,
    run_jobs,
    save_tiny,
    tiny_tokenizer,
)

extended = partial(pytest.param, marks=pytest.mark.extended)


def save_t5(folder):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=259, decoder_start_token_id=0, eos_token_id=2, initializer_factor=2.0, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def count_rows(backend):
    """A list that gets the number of tokens of each call that embeds some."""
    runner, rows = backend.runner, []
    if hasattr(runner, "_model"):
        for module in runner._model.modules():
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 259:
                module.register_forward_pre_hook(lambda _, ids: rows.append(ids[0].numel()))
    else:
        kernels = runner._decoder.kernels
        embed = kernels.weight_rows
        kernels.weight_rows = lambda table, ids: rows.append(len(ids)) or embed(table, ids)
    return rows


@pytest.mark.parametrize(
    ("family", "kernels", "path"),
    [
        ("llama", "auto", "fused"),
        extended("llama", "torch", "fused"),
        ("qwen3.5", "auto", "fused"),
        extended("lfm2", "torch", "fused"),
        extended("nemotron", "auto", "fused"),
        ("gemma3", "auto", "fused"),
        extended("mistral", "torch", "fused"),
        ("gpt2", "auto", "paged"),
        extended("mamba", "auto", "own cache"),
        extended("bloom", "auto", "own cache"),
        ("t5", "auto", "own cache"),
    ],
)
def test_each_token_of_a_beam_is_computed_once(start, tmp_path, family, kernels, path):
    save = save_family if family in TEXT_MODELS else save_tiny
    expected = save_t5(tmp_path) if family == "t5" else reference(save(tmp_path, family))
    model, prompt = load(tmp_path, kernels=kernels), tokens_of(200)
    assert model.facts["path"].startswith(path)
    bus = start("--temperature", 0, "--max-new-tokens", 64, load=lambda _: model)
    rows = count_rows(model.backend)

    reply = bus.ask(prompt=prompt, num_beams=4, max_tokens=64, ignore_eos=True)

    decoder_start = family == "t5"
    assert sum(rows) == 200 + decoder_start + 63 * 4
    wanted = expected.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, 200, dtype=torch.long),
        **{"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 64, "eos_token_id": [-1]},
        **{"output_scores": True, "return_dict_in_generate": True},
    )
    scores = [output["beam_score"] for output in reply["outputs"]]
    assert scores == pytest.approx(wanted.sequences_scores.tolist(), abs=1e-4)


@pytest.mark.extended
def test_an_encoder_that_read_other_tokens_is_not_forked_from(tmp_path):
    save_t5(tmp_path)
    tokens = tokens_of(12)
    other_split = Job(tokens[:10], 1, generated=tokens[10:], branches=4)
    [[alone]] = run_jobs(load(tmp_path).backend, [other_split])

    backend = load(tmp_path).backend
    run_jobs(backend, [Job(tokens[:11], 1, branches=4)])
    [[after]] = run_jobs(backend, [other_split])
    assert after.scores == alone.scores


def test_a_cache_that_cannot_be_copied_is_still_used(tmp_path, monkeypatch, caplog):
    def refuse(self, memo):
        raise TypeError("it holds a lock")

    folder = save_tiny(tmp_path, "bloom")
    monkeypatch.setattr(transformers.DynamicCache, "__deepcopy__", refuse, raising=False)
    backend, prompt = load(folder).backend, tokens_of(9)
    assert "no usable cache" not in caplog.text
    [first] = generate(backend, [Job(prompt, 1, branches=2)])
    [second] = generate(backend, [Job(prompt, 1, generated=first, branches=2)])
    assert first + second == reference_greedy(reference(folder), prompt, 2)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_next_turn_reuses_the_part_filled_page(tmp_path, family):
    folder = save_tiny(tmp_path, family)
    backend, prompt = load(folder).backend, tokens_of(21)
    [reply] = generate(backend, [Job(prompt, 5)])
    prompt = [*prompt, *reply, 7, 8]
    [outputs] = run_jobs(backend, [Job(prompt, 12)])
    assert outputs[0].cached_tokens == 21 + 4  # the last token of a reply is never computed
    tokens = [token for output in outputs for token in output.tokens]
    assert tokens == reference_greedy(reference(folder), prompt, 12)
