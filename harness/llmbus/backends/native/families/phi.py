"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: a Llama with fused matrices, and often LongRoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from llmbus.backends.native.families.family import Family, Size
from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import LayerSpec, LinearSpec, MlpSpec
from llmbus.model_files.gguf.metadata import GgufMetadata


class Phi3(Family, kw_only=True):
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Size | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    lm_head_bias: Literal[False] = False
    full_attn_mod: Literal[1] = 1
    interpolate_factor: Literal[1] = 1

    ROPE_FIELDS: ClassVar = {"partial_rotary_factor", "long_factor"}
    GGUF_NAMES: ClassVar = Family.GGUF_NAMES | {
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header)
        # Converters wrote the window wrongly, so llama.cpp ignores it too.
        header.take("attention.sliding_window")
        rope = config["rope_parameters"]
        if original := rope.get("original_max_position_embeddings"):
            config["original_max_position_embeddings"] = original
        if long := header.take_floats("rope_factors_long.weight"):
            rope["short_factor"] = header.take_floats("rope_factors_short.weight")
            rope["attention_factor"] = header.take("rope.scaling.attn_factor", 1.0)
            rope |= {"rope_type": "longrope", "long_factor": long}
        return config

    def layer(self, index: int, prefix: str) -> LayerSpec:
        attention, mlp = self.attention(prefix, window=self.sliding_window), self.mlp(prefix)
        attention = replace(attention, qkv=_fused(attention.qkv, f"{prefix}.self_attn.qkv_proj"))
        return LayerSpec(
            attention, MlpSpec(_fused(mlp.gate_up, f"{prefix}.mlp.gate_up_proj"), mlp.down)
        )

    def rope_from(self, parameters: Mapping[str, Any]) -> Rope:
        if parameters.get("rope_type", parameters.get("type")) in ("su", "yarn", "longrope"):
            original = self.original_max_position_embeddings
            parameters = {
                "factor": self.max_position_embeddings / original,
                **parameters,
                "rope_type": "longrope",
                "original_max_position_embeddings": original,
            }
        return super().rope_from(parameters)


def _fused(linear: LinearSpec, module: str) -> LinearSpec:
    return replace(linear, modules=((module, sum(size for _, size in linear.modules)),))
