"""Each family on the fused decoder, against plain transformers on a tiny random checkpoint."""

import json
import math
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmbus.backends.native.families import FAMILIES, spec_of
from llmbus.engine.jobs import Job
from llmbus.kernels.c_kernels import instruction_sets
from llmbus.protocol import StartupError
from llmbus.protocol.errors import NotFused
from tests.support.adapters import (
    TEXT,
    adapter_named,
    assert_matches,
    lora,
    save_adapter,
    tokens_of,
)
from tests.support.families import (
    TEXT_MODELS,
    WRAPPED,
    extended_except,
    family_reference,
    fresh_reference,
    save_family,
)
from tests.support.models import (
    DEVICE,
    generate,
    load,
    logprobs,
    reference_greedy,
    reference_logprobs,
    run_jobs,
)

KERNELS = ["torch", *(instruction_sets() if DEVICE == "cpu" else ())]
EVERY = [*TEXT_MODELS, *WRAPPED]
# Between them, these have most operations.
VARIED = ["qwen3.5-moe", "gemma4-e", "gemma4-moe", "lfm2-moe", "phi4-mini", "granite"]
# The first tier has one of each kind: dense, recurrent, windowed, with experts, and wrapped.
QUICK = ["llama3-rope", "qwen3.5", "gemma4-e", "lfm2-moe", "granite4-moe", "mistral3"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))


def test_every_family_is_tested():
    tested = {
        kind for kind, _ in [*TEXT_MODELS.values(), *(text for _, text, _ in WRAPPED.values())]
    }
    assert tested == FAMILIES.keys()


@pytest.mark.parametrize("name", extended_except(EVERY, *QUICK))
def test_equals_generate_alone_in_a_batch_and_from_the_cache(saved, name):
    """The windows are 20 tokens and the original contexts 32, so replies cross them."""
    expected = family_reference(saved(name))
    prompts = [tokens_of(length) for length in (1, 16, 70)]
    wanted = [reference_greedy(expected, prompt, 20) for prompt in prompts]
    next_turn = [*prompts[2], *wanted[2], *tokens_of(5)]
    for kernels in KERNELS[:2]:
        model = load(saved(name), kernels=kernels)
        assert model.facts["path"] == f"fused/{kernels}"
        assert generate(model.backend, [Job(prompts[1], 20)]) == wanted[1:2]
        assert generate(model.backend, [Job(prompt, 20) for prompt in prompts]) == wanted
        [outputs] = run_jobs(model.backend, [Job(next_turn, 5)])
        assert outputs[0].cached_tokens >= 80
        assert [t for out in outputs for t in out.tokens] == reference_greedy(
            expected, next_turn, 5
        )
        assert_matches(model, None, expected, tokens_of(420))  # more than one step's worth


@pytest.mark.extended
@pytest.mark.parametrize("kernels", KERNELS[2:])
def test_the_other_instruction_sets(saved, kernels):
    for name in VARIED:
        assert_matches(load(saved(name), kernels=kernels), None, family_reference(saved(name)))


@pytest.mark.parametrize(
    "name", extended_except([*VARIED, "gpt-oss", "nemotron-latent"], "lfm2-moe")
)
def test_fewer_bits_stay_near_and_do_not_depend_on_the_batch(saved, name):
    exact = reference_logprobs(family_reference(saved(name)), TEXT)
    jobs = [Job(tokens_of(length), 12, logprobs=0) for length in (3, 21, 50)]
    for flags, limit in ({"torch_dtype": "bf16"}, 0.06), ({"bits": 8}, 0.1), ({"bits": 4}, 0.6):
        flags.setdefault("torch_dtype", None)
        flags.update(device="cpu", no_speculation=True)
        backend = load(saved(name), **flags).backend
        assert 0 < (logprobs(backend, TEXT) - exact).abs().median() < limit
        alone = [run_jobs(backend, [job])[0] for job in jobs]
        together = run_jobs(load(saved(name), **flags).backend, jobs)
        assert [[o.scores for o in each] for each in together] == [
            [o.scores for o in each] for each in alone
        ]


ADAPTERS = [(name, {}) for name in [*VARIED, "qwen3-moe", "qwen3.5-vl", "gemma3-vl", "mistral3"]]
ADAPTERS += [
    ("qwen3-next", {}),
    ("granite4-moe", {}),
    ("gpt-oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    (
        "nemotron-latent",
        {"target_modules": r".*(in|v|down|latent)_proj", "target_parameters": ["experts.up_proj"]},
    ),
    ("gemma4-moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ("lfm2-moe", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]}),
    ("qwen3.5-vl", {"target_modules": r".*language_model.*\.(in_proj_z|o_proj)"}),
]


@pytest.mark.parametrize(
    ("name", "options"), extended_except(ADAPTERS, ("lfm2-moe", {}), ("mistral3", {}))
)
def test_loras_equal_peft_merged_and_side_by_side(saved, tmp_path, name, options):
    expected = {
        key: save_adapter(tmp_path / str(key), fresh_reference(saved(name)), lora(**options), seed)
        for seed, key in enumerate([None, "b"])
    }
    expected["base"] = family_reference(saved(name))
    for kernels in KERNELS[:2]:
        adapters = f"{tmp_path}/None", f"b={tmp_path}/b"
        model = load(saved(name), kernels=kernels, adapter=adapters)
        for key, wanted in expected.items():
            assert_matches(model, key, wanted)
        jobs = [Job(TEXT[:9], 8, adapter=adapter_named(model, key)) for key in expected]
        replies = [reference_greedy(wanted, TEXT[:9], 8) for wanted in expected.values()]
        assert generate(model.backend, jobs) == replies


def rewrite_adapter(folder, edit):
    file = folder / "adapter_model.safetensors"
    save_file({key: each.clone() for key, each in edit(load_file(file)).items()}, file)


def renamed(old, new):
    return lambda weights: {key.replace(old, new): each for key, each in weights.items()}


def test_a_lora_under_an_unknown_prefix_is_refused(saved, tmp_path):
    save_adapter(tmp_path, saved("qwen3"))
    rewrite_adapter(tmp_path, renamed(".model.layers", "._orig_mod.model.layers"))
    with pytest.raises(StartupError, match=r"_orig_mod.* match nothing"):
        load(saved("qwen3"), adapter=(str(tmp_path),))


def test_a_lora_with_the_older_names_of_a_wrapped_model(saved, tmp_path):
    config = lora(target_modules=r"model\.language_model\..*\.q_proj")
    expected = save_adapter(tmp_path, fresh_reference(saved("gemma3-vl")), config)
    rewrite_adapter(tmp_path, renamed("model.model.language_model", "model.language_model.model"))
    assert_matches(load(saved("gemma3-vl"), adapter=(str(tmp_path),)), None, expected)


def test_a_lora_on_projections_that_a_shared_layer_never_reads(saved, tmp_path):
    expected = save_adapter(tmp_path, saved("gemma4-e"), lora(target_modules=["k_proj"]))
    rewrite_adapter(tmp_path, lambda weights: weights | renamed("layers.0", "layers.2")(weights))
    assert_matches(load(saved("gemma4-e"), adapter=(str(tmp_path),)), None, expected)


def test_a_dora_that_was_trained_on_a_whole_wrapped_model(saved, tmp_path):
    config = lora(target_modules=["q_proj"], use_dora=True)
    expected = save_adapter(tmp_path, fresh_reference(saved("qwen3.5-vl")), config)
    assert_matches(load(saved("qwen3.5-vl"), adapter=(str(tmp_path),)), None, expected)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def as_published(config, without, **fields):
    return {key: value for key, value in config.items() if key not in without.split()} | fields


# The same models, as the older versions of transformers that wrote the hub's configs put them.
PUBLISHED = {
    "gemma3": lambda c: as_published(
        c,
        "rope_parameters layer_types tie_word_embeddings",
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        rope_local_base_freq=10_000,
        sliding_window_pattern=6,
        cache_implementation="hybrid",
    ),
    "gemma4-moe": lambda c: as_published(
        c, "per_layer_config", global_head_dim=32, num_global_key_value_heads=1
    ),
    "qwen3.5": lambda c: as_published(
        c, "layer_types", attn_output_gate=True, mlp_only_layers=[], mtp_num_hidden_layers=1
    ),
    "qwen3-moe": lambda c: as_published(
        c,
        "num_local_experts",
        num_experts=6,
        shared_expert_intermediate_size=0,
        qkv_bias=False,
        use_qk_norm=True,
    ),
    "qwen3.5-vl": lambda c: as_published(
        c,
        "",
        language_model_only=False,
        text_config=c["text_config"] | {"output_gate_type": "swish"},
    ),
    "smolvlm": lambda c: as_published(c, "", use_reentrant_checkpointing=False),
    "phi4-mini": lambda c: as_published(
        c,
        "rope_parameters",
        partial_rotary_factor=0.75,
        rope_scaling={"type": "su", "short_factor": [1, 1.1, 1.3], "long_factor": [1.5, 3, 7]},
        lm_head_bias=False,
    ),
    "lfm2": lambda c: as_published(
        c, "layer_types intermediate_size", full_attn_idxs=[1], block_ff_dim=100, num_heads=6
    ),
    "gpt-oss": lambda c: as_published(
        c,
        "rope_parameters swiglu_alpha",
        rope_scaling=as_published(c["rope_parameters"], "rope_theta", beta_fast=32.0),
        rope_theta=10_000,
        experts_per_token=2,
        initial_context_length=32,
    ),
    "qwen3-next": lambda c: as_published(
        c,
        "rope_parameters layer_types",
        full_attention_interval=4,
        partial_rotary_factor=0.25,
        rope_scaling=None,
        rope_theta=10_000,
        use_sliding_window=False,
    ),
    "granite4-moe": lambda c: as_published(
        c,
        "rope_parameters time_step_limit",
        layer_types=["mamba", "attention", "mamba"],
        position_embedding_type="nope",
        normalization_function="rmsnorm",
        init_method="mup",
        rope_scaling=None,
        rope_theta=10_000,
    ),
    "nemotron-moe": lambda c: as_published(
        c,
        "layers_block_type mtp_layers_block_type",
        hybrid_override_pattern="MEM*E",
        mtp_hybrid_override_pattern="*E",
        num_hidden_layers=5,
        norm_eps=1e-5,
        partial_rotary_factor=1.0,
        rope_theta=10_000,
        time_step_limit=[0.0, math.inf],
    ),
    "qwen2.5-vl": lambda c: as_published(
        c["text_config"] | c,
        "text_config rope_parameters",
        rope_scaling={"type": "mrope", "mrope_section": [2, 1, 1]},
        rope_theta=10_000.0,
    ),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_in_its_published_form_gives_the_same_model(saved, name):
    config = config_of(saved(name))
    assert spec_of(PUBLISHED[name](config)) == spec_of(config)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"layer_types": ["full_attention"]}, "cannot follow"),
        ("gemma4-e", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ("gemma4-e", {"num_kv_shared_layers": 4}, "cannot follow"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "divide"),
        ("qwen3.5-vl", {"novel_scale": 2}, "novel_scale"),
        ("qwen3-moe", {"num_experts_per_tok": 7}, "7 of 6"),
        ("lfm2", {"conv_L_cache": 9}, "conv_L_cache"),
        ("phi4-mini", {"head_dim": 16}, "does not fit"),
        ("granite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gpt-oss", {"swiglu_limit": 8.0}, "swiglu_limit"),
        ("qwen3-next", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("granite4-moe", {"time_step_limit": [0.01, 1.0]}, "time_step_limit"),
        ("granite4-moe", {"mamba_n_groups": 3}, "divide"),
        ("nemotron-moe", {"n_group": 4}, "groups of experts"),
        ("nemotron-moe", {"sliding_window": 20}, "sliding_window"),
        ("nemotron-moe", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, "follow"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_what_a_family_cannot_do_exactly_rules_it_out(saved, name, fields, cause):
    with pytest.raises(NotFused, match=cause):
        spec_of(config_of(saved(name)) | fields)


@pytest.mark.parametrize("name", ["mistral3", "qwen2.5-vl", "qwen3-vl", "smolvlm", "gemma3-vl"])
def test_a_wrapped_model_that_is_not_fused_still_serves_text(tmp_path, name):
    config = config_of(save_family(tmp_path, name))
    Path(tmp_path, "config.json").write_text(json.dumps(config | {"novel_scale": 2}))
    model, expected = load(tmp_path), fresh_reference(tmp_path)
    assert model.facts["backend"] == "transformers"
    assert generate(model.backend, [Job(TEXT, 9)]) == [reference_greedy(expected, TEXT, 9)]


def test_a_chat_template_that_only_the_processor_has(tmp_path):
    save_family(tmp_path, "mistral3")
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "<{{ messages[0].content }}>"}')
    chat = [{"role": "user", "content": "Hi"}]
    assert load(tmp_path).tokenizer.render_chat(chat, None, prompt=True) == "<Hi>"


@pytest.mark.extended
def test_smolvlm_serves_text():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = load(name)
    assert model.facts["path"].startswith("fused")
    expected = fresh_reference(name)
    prompt = model.tokenizer.encode(
        "<|im_start|>User: Name a colour.<end_of_utterance>\nAssistant:"
    )
    assert generate(model.backend, [Job(prompt, 8)]) == [reference_greedy(expected, prompt, 8)]
    found = logprobs(model.backend, prompt)
    torch.testing.assert_close(found, reference_logprobs(expected, prompt), atol=1e-3, rtol=0)
