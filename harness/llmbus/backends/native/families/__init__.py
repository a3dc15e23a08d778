"""A family is a config class: its fields are all that it knows, and it makes a spec of them."""

from collections.abc import Mapping
from typing import Any

import msgspec

from llmbus.backends.interface import NotFused
from llmbus.backends.native.families.dense import Dense
from llmbus.backends.native.families.llama import Llama
from llmbus.backends.native.families.mistral import Mistral
from llmbus.backends.native.families.qwen import Qwen2, Qwen3
from llmbus.backends.native.spec import ModelSpec
from llmbus.protocol.values import shorten

FAMILIES: dict[str, type[Dense]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}

# Fields that do not change what a model computes: of training, generating, and who saved it.
_HARMLESS = {
    *("model_type", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "tokenizer_class"),
    *("initializer_range", "attention_dropout", "pretraining_tp", "gradient_checkpointing"),
    *("max_length", "max_sequence_length", "do_sample", "temperature", "top_k", "top_p"),
    *("id2label", "label2id", "return_dict", "output_attentions", "output_hidden_states"),
    *("is_llama_config", "model_name", "name_or_path", "attn_implementation"),
    *("transformers_version", "transformers.js_config"),
}
_HARMLESS_PREFIXES = "_", "unsloth"


def family_of(name: object) -> type[Dense]:
    if not isinstance(name, str) or name not in FAMILIES:
        raise NotFused(f"it lacks the {shorten(str(name))} family")
    return FAMILIES[name]


def spec_of(config: Mapping[str, Any]) -> ModelSpec:
    """A field that the family does not know is never passed over: it might change the result."""
    family = family_of(config.get("model_type"))
    fields = {
        name: value
        for name, value in config.items()
        if name in family.__struct_fields__
        or not (value is None or name in _HARMLESS or name.startswith(_HARMLESS_PREFIXES))
    }
    if unknown := fields.keys() - family.__struct_fields__:
        raise NotFused(f"it does not know the config's {shorten(min(unknown))}")
    try:
        return msgspec.convert(fields, family).spec()
    except msgspec.ValidationError as error:
        raise NotFused(f"it cannot follow the config: {shorten(str(error), 200)}") from None
