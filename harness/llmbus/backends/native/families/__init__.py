"""The decoder families that the native back end runs, and the table that finds one for a model.

A family is a config class. It lists every config field that it understands, and makes a `ModelSpec`
of them. To add one, subclass `family.Family` and list it in `FAMILIES`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from llmbus.backends.native.families.family import Family
from llmbus.backends.native.families.fields import refuse_unknown, unwrap
from llmbus.backends.native.families.gemma3 import Gemma3
from llmbus.backends.native.families.gemma4 import Gemma4, Gemma4Unified
from llmbus.backends.native.families.gpt_oss import GptOss
from llmbus.backends.native.families.granite import Granite
from llmbus.backends.native.families.granite4 import Granite4
from llmbus.backends.native.families.lfm2 import Lfm2, Lfm2Moe
from llmbus.backends.native.families.llama import Llama
from llmbus.backends.native.families.mistral import Ministral3, Mistral
from llmbus.backends.native.families.nemotron import NemotronH
from llmbus.backends.native.families.phi import Phi3
from llmbus.backends.native.families.qwen import (
    Qwen2,
    Qwen2VL,
    Qwen3,
    Qwen3Moe,
    Qwen3VL,
    Qwen3VLMoe,
)
from llmbus.backends.native.families.qwen3_5 import Qwen35, Qwen35Moe
from llmbus.backends.native.families.qwen3_next import Qwen3Next
from llmbus.backends.native.families.smollm3 import SmolLM3
from llmbus.backends.native.spec import DeltaRuleSpec, ModelSpec
from llmbus.model_files.gguf.metadata import GgufMetadata
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

# This maps a config's `model_type` to its family and its GGUF architecture. The latter is None
# where GGUF files use another entry's architecture.
FAMILIES: dict[str, tuple[type[Family], str | None]] = {
    "gemma3_text": (Gemma3, "gemma3"),
    "gemma4_text": (Gemma4, "gemma4"),
    "gemma4_unified_text": (Gemma4Unified, None),
    "gpt_oss": (GptOss, "gpt-oss"),
    "granite": (Granite, "granite"),
    "granitemoehybrid": (Granite4, "granitehybrid"),
    "lfm2": (Lfm2, "lfm2"),
    "lfm2_moe": (Lfm2Moe, "lfm2moe"),
    "llama": (Llama, "llama"),
    "ministral": (Mistral, None),
    "ministral3": (Ministral3, "mistral3"),
    "mistral": (Mistral, None),
    "nemotron_h": (NemotronH, "nemotron_h"),
    "phi3": (Phi3, "phi3"),
    "qwen2": (Qwen2, "qwen2"),
    "qwen2_vl_text": (Qwen2VL, "qwen2vl"),
    "qwen2_5_vl_text": (Qwen2VL, None),
    "qwen3": (Qwen3, "qwen3"),
    "qwen3_moe": (Qwen3Moe, "qwen3moe"),
    "qwen3_next": (Qwen3Next, "qwen3next"),
    "qwen3_vl_text": (Qwen3VL, "qwen3vl"),
    "qwen3_vl_moe_text": (Qwen3VLMoe, "qwen3vlmoe"),
    "qwen3_5_text": (Qwen35, "qwen35"),
    "qwen3_5_moe_text": (Qwen35Moe, "qwen35moe"),
    "smollm3": (SmolLM3, "smollm3"),
}


def spec_of(config: Mapping[str, Any]) -> ModelSpec:
    """Returns the spec for a config.json, or raises NotFused."""
    text, outer = unwrap(config)
    kind = text.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise _lacking(kind)
    family, _ = FAMILIES[kind]
    refuse_unknown(outer, family.__struct_fields__)
    with as_not_fused("the config"):
        return _spec(family, text)


def spec_of_gguf(header: GgufMetadata) -> tuple[ModelSpec, type[Family]]:
    """Returns the spec and the family for a GGUF file's header, or raises NotFused."""
    for family, architecture in FAMILIES.values():
        if architecture == _listed_architecture(header):
            with as_not_fused("the file's keys"):
                return _spec(family, family.config_from(header)), family
    raise _lacking(header.architecture)


def _listed_architecture(header: GgufMetadata) -> str:
    """Returns the name in `FAMILIES`, where the converter gives one family several."""
    if header.architecture in ("granite", "granitemoe") and header.has("ssm.state_size"):
        return "granitehybrid"  # This is a Granite 4 whose layers all attend.
    return "nemotron_h" if header.architecture == "nemotron_h_moe" else header.architecture


def _spec(family: type[Family], config: Mapping[str, Any]) -> ModelSpec:
    refuse_unknown(config, {*family.__struct_fields__, *family.UNUSED})
    spec = msgspec.convert(config, family).spec()
    for each in spec.attentions:
        if each.heads % each.kv_heads or (each.rope and not each.rope.fits(each.head_dim)):
            raise NotFused("the heads do not divide evenly, or the rope does not fit them")
    mixers = (layer.mixer for layer in spec.layers)
    if any(isinstance(each, DeltaRuleSpec) and each.heads % each.key_heads for each in mixers):
        raise NotFused("the heads do not divide evenly")
    return spec


@contextmanager
def as_not_fused(what: str) -> Iterator[None]:
    """Turns an error in making a spec into NotFused.

    Fields that are each valid may not fit together, such as a list that lacks a layer.
    """
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise NotFused(f"it cannot follow {what}: {shorten(str(error), 200)}") from None


def _lacking(name: object) -> NotFused:
    return NotFused(f"it lacks the {shorten(str(name))} family")
