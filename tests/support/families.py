"""A tiny random model of each family that the fused decoder runs, saved as the hub has it."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import TINY_SIZES, save_random, save_tiny

SLIDING, FULL, DELTA = "sliding_attention", "full_attention", "linear_attention"
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"sliding_window": 20}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

QWEN3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 64, "intermediate_size": ...}
GEMMA3 = WINDOW | {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 16}
GEMMA3["rope_parameters"] = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}
GEMMA4 = WINDOW | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": 2 * [SLIDING, FULL]}
GEMMA4_E = GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": None}
GEMMA4_E |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_31B = GEMMA4 | {"hidden_size_per_layer_input": 0}
GEMMA4_31B |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_31B | {"enable_moe_block": True, "top_k_experts": 2}
GEMMA4_MOE |= {"num_experts": 6, "moe_intermediate_size": 32}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.3], "long_factor": [1.5, 3, 7]}
PHI4_MINI = {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.75}}
PHI4_MINI |= {"original_max_position_embeddings": 32, "tie_word_embeddings": True}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4}
MINISTRAL3 = SCALED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3 |= {"beta_fast": 32.0, "beta_slow": 1.0, "llama_4_scaling_beta": 0.3}
MINISTRAL3 = {"rope_parameters": MINISTRAL3, "head_dim": 16, "max_position_embeddings": 128 * 32}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]}
GPT_OSS = WINDOW | {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}
GPT_OSS |= {"intermediate_size": 48}  # Its experts' matrices are square, as the real ones are.
GPT_OSS["rope_parameters"] = SCALED | {"rope_type": "yarn", "truncate": False}
QWEN3_NEXT = QWEN3_5_MOE | {"rope_parameters": {"rope_theta": 1e4}, "intermediate_size": 100}
GRANITE4 = GRANITE | {"attention_multiplier": 0.2, "tie_word_embeddings": True}
GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 100}
GRANITE4 |= {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 32}
GRANITE4_MICRO = GRANITE4 | {"layer_types": [FULL, FULL], "position_embedding_type": "rope"}
GRANITE4 |= {"num_hidden_layers": 3, "layer_types": [DELTA, FULL, DELTA]}
GRANITE4_MOE = GRANITE4 | {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE4_MOE |= {"intermediate_size": 32, "shared_intermediate_size": 64}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16}
NEMOTRON |= {"n_groups": 2, "chunk_size": 32, "num_hidden_layers": ...}
NEMOTRON_MOE = NEMOTRON | {"hybrid_override_pattern": "MEM*E", "routed_scaling_factor": 2.5}
NEMOTRON_MOE |= {"n_routed_experts": 6, "moe_intermediate_size": 32}
NEMOTRON_MOE |= {"moe_shared_expert_intermediate_size": 64}
NEMOTRON_LATENT = NEMOTRON_MOE | {"moe_latent_size": 32, "n_group": 3, "topk_group": 2}
NEMOTRON_LATENT |= {"hybrid_override_pattern": "M*E"}

TEXT_MODELS = {
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "yarn": ("llama", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", WINDOW | {"head_dim": 20}),
    "ministral": ("ministral", WINDOW | {"head_dim": 8, "layer_types": [FULL, SLIDING]}),
    "ministral3": ("ministral3", MINISTRAL3),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3.5": ("qwen3_5_text", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4-e": ("gemma4_text", GEMMA4_E),
    "gemma4-31b": ("gemma4_text", GEMMA4_31B),
    "gemma4-12b": ("gemma4_unified_text", GEMMA4_31B),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "phi4": ("phi3", {}),
    "phi4-mini": ("phi3", PHI4_MINI),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE | {"attention_multiplier": 0.2}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32}),
    "lfm2-moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "qwen3-next": ("qwen3_next", QWEN3_NEXT),
    "granite4": ("granitemoehybrid", GRANITE4),
    "granite4-moe": ("granitemoehybrid", GRANITE4_MOE),
    "granite4-micro": ("granitemoehybrid", GRANITE4_MICRO),
    "nemotron": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M*-"}),
    "nemotron-moe": ("nemotron_h", NEMOTRON_MOE),
    "nemotron-latent": ("nemotron_h", NEMOTRON_LATENT),
}

_VIT = {"hidden_size": 16, "intermediate_size": 16}
_VIT_LAYERS = _VIT | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VIT = _VIT | {"depth": 1, "num_heads": 2, "out_hidden_size": 48}
_QWEN3_VIT = _QWEN_VIT | {"deepstack_visual_indexes": [0]}
_MROPE = {"head_dim": 8, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
# The type of the whole, the text model inside it, and the vision tower.
WRAPPED = {
    "qwen3.5-vl": ("qwen3_5", TEXT_MODELS["qwen3.5"], _QWEN_VIT),
    "qwen3.5-moe-vl": ("qwen3_5_moe", TEXT_MODELS["qwen3.5-moe"], _QWEN_VIT),
    "qwen2.5-vl": ("qwen2_5_vl", ("qwen2_5_vl_text", _MROPE), _QWEN_VIT),
    "qwen2-vl": (
        "qwen2_vl",
        ("qwen2_vl_text", _MROPE),
        {"depth": 1, "embed_dim": 16, "num_heads": 2},
    ),
    "qwen3-vl": ("qwen3_vl", ("qwen3_vl_text", _MROPE), _QWEN3_VIT),
    "qwen3-moe-vl": ("qwen3_vl_moe", ("qwen3_vl_moe_text", _MROPE | EXPERTS), _QWEN3_VIT),
    "gemma3-vl": ("gemma3", TEXT_MODELS["gemma3"], _VIT_LAYERS),
    "gemma4-vl": ("gemma4", TEXT_MODELS["gemma4-e"], _VIT_LAYERS),
    "gemma4-12b-vl": ("gemma4_unified", TEXT_MODELS["gemma4-12b"], {}),
    "mistral3": ("mistral3", TEXT_MODELS["ministral3"], _VIT_LAYERS),
    "smolvlm": ("smolvlm", ("llama", {}), _VIT_LAYERS),
}


def extended_except(cases, *quick):
    """Returns the cases as parameters, all in the extended tier except those in `quick`."""
    assert all(each in cases for each in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.extended,
        )
        for case in cases
    ]


def save_family(folder, name, **overrides):
    whole, (model_type, options), tower = WRAPPED.get(name) or (None, TEXT_MODELS[name], None)
    options = TINY_SIZES | deepcopy(options) | overrides
    if "vocab_size_per_layer_input" in options:
        options["vocab_size_per_layer_input"] = options["vocab_size"]
    if whole is None:
        return save_tiny(folder, model_type, **options)
    text = {key: value for key, value in options.items() if value is not ...}
    tied = {key: text[key] for key in text.keys() & {"tie_word_embeddings"}}
    config = transformers.AutoConfig.for_model(
        whole, text_config=text | {"model_type": model_type}, vision_config=dict(tower), **tied
    )
    save_random(folder, transformers.AutoModelForImageTextToText, config)
    if whole == "qwen3_vl_moe":  # the hub has its experts with their inputs first
        weights = load_file(file := f"{folder}/model.safetensors")
        weights |= {k: w.mT.contiguous() for k, w in weights.items() if ".experts." in k}
        save_file({k: w.clone() for k, w in weights.items()}, file, {"format": "pt"})
    return str(folder)


def fresh_reference(folder):
    """The whole checkpoint in plain transformers, tower and all."""
    wrapped = hasattr(transformers.AutoConfig.from_pretrained(folder), "text_config")
    loader = "AutoModelForImageTextToText" if wrapped else "AutoModelForCausalLM"
    return getattr(transformers, loader).from_pretrained(folder, dtype=torch.float32).eval()


family_reference = cache(fresh_reference)
