"""Mistral 7B, Nemo and Small, whose GGUF files call themselves Llama; and the Ministrals."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llmbus.backends.native.families.family import AttentionTypes, Family, Heads, Size
from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import LayerSpec
from llmbus.model_files.gguf.metadata import GgufMetadata


class Mistral(Family, kw_only=True):
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096
    # If a config has this field, transformers takes the model for a Ministral.
    layer_types: AttentionTypes | None = None

    def layer(self, index: int, prefix: str) -> LayerSpec:
        slides = not self.layer_types or self.layer_types[index] == "sliding_attention"
        attention = self.attention(prefix, window=self.sliding_window if slides else None)
        return LayerSpec(attention, self.mlp(prefix))


class Ministral3(Family, kw_only=True):
    num_key_value_heads: Heads | None = 8
    head_dim: Heads | None = 128
    max_position_embeddings: Size = 262_144
    rms_norm_eps: float = 1e-5
    rope_parameters: dict[str, Any]
    sliding_window: Size | None = None

    ROPE_FIELDS: ClassVar = {"llama_4_scaling_beta"}
    GGUF_INTERLEAVES: ClassVar[bool] = True

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header)
        config["rope_parameters"] |= {
            "mscale": 1.0,
            "mscale_all_dim": header.take("rope.scaling.yarn_log_multiplier"),
            "llama_4_scaling_beta": header.take("attention.temperature_scale"),
        }
        return config

    def layer(self, index: int, prefix: str) -> LayerSpec:
        return LayerSpec(self.attention(prefix, window=self.sliding_window), self.mlp(prefix))

    def rope_from(self, parameters: Mapping[str, Any]) -> Rope:
        return super().rope_from({**parameters, "max_position_embeddings": None})  # unused
