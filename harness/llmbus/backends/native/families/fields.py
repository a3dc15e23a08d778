"""Says which fields of a config.json can be ignored, and finds the text model in a wrapper.

A wrapper is a multimodal model: a text model, with towers for images or audio.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

# These fields do not change what a model computes. They concern training, sampling or saving.
_HARMLESS = re.compile(
    r"""
    _.* | unsloth.* | model_type | architectures | auto_map | (torch_)?dtype | use_bfloat16
    | use_cache | cache_implementation | attn_implementation | chunk_size_feed_forward
    | .*_token_(id|index) | tokenizer_class | id2label | label2id | is_llama_config | model_name
    | name_or_path | transformers_version | transformers\.js_config | torchscript | tf_legacy_loss
    | initializer_range | attention_dropout | (embd|resid)_pdrop | pretraining_tp
    | (gradient|use_reentrant)_checkpointing | neftune_noise_alpha | router_aux_loss_coef
    | return_dict(_in_generate)? | output_(attentions|hidden_states|router_logits|scores)
    | (max|min)_length | max_sequence_length | do_sample | temperature | top_[kp] | typical_p
    | num_(beams|beam_groups|return_sequences) | (length|repetition|diversity)_penalty
    | (encoder_)?no_repeat_ngram_size | early_stopping | remove_invalid_values
    | is_decoder | perceiver_config | pixel_shuffle_factor | language_model_only
    """,
    re.VERBOSE,
)
_HARMLESS_IF_OFF = {
    *("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "pruned_heads"),
    *("qk_layer_norms", "use_resampler"),
}
_TOWER_FIELD = re.compile(
    r"(vision|audio|image|video|mm|multimodal|projector)_.*|spatial_merge_size|scale_factor"
)

# This maps a wrapper's `model_type` to that of its text model, for configs that name none.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "mistral3": "mistral",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
_TIED_UNLESS_STATED = "gemma3", "gemma4", "gemma4_unified", "mistral3"


def unwrap(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Returns the text model's config, and the wrapper's other fields that are not a tower's."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in WRAPPERS:
        return config, {}
    outer = {name: value for name, value in config.items() if not _TOWER_FIELD.fullmatch(name)}
    text = outer.pop("text_config", None)
    if not isinstance(text, dict):  # Qwen2.5-VL was published with a flat config.
        return outer | {"model_type": WRAPPERS[kind]}, {}
    # The two levels often disagree. A head that is stored and differs is used in any case.
    tied = outer.get("tie_word_embeddings", kind in _TIED_UNLESS_STATED)
    text = text | {"tie_word_embeddings": bool(tied or text.get("tie_word_embeddings"))}
    if text.get("model_type", kind) == kind:
        text["model_type"] = WRAPPERS[kind]
    return text, outer


def refuse_unknown(config: Mapping[str, Any], known: Collection[str]) -> None:
    """Raises NotFused for a field that the family does not know, since it might change results."""
    for name, value in sorted(config.items()):
        is_off = value is None or (name in _HARMLESS_IF_OFF and not value)
        if not (name in known or is_off or _HARMLESS.fullmatch(name)):
            raise NotFused(f"it does not know the config's {shorten(name)}")
