"""Granite 3: a Llama with four multipliers."""

from dataclasses import replace
from typing import Any, ClassVar

from llmbus.backends.native.families.family import Positive
from llmbus.backends.native.families.llama import Llama
from llmbus.backends.native.spec import LayerSpec, ModelSpec
from llmbus.model_files.gguf.metadata import GgufMetadata
from llmbus.protocol.errors import NotFused


class Granite(Llama, kw_only=True):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    GGUF_KEYS: ClassVar = Llama.GGUF_KEYS | {
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        # Granite's GGUF files use this key to say whether the model has RoPE.
        if not header.take("rope.scaling.finetuned", default=True):
            raise NotFused("it has no rope")
        return super().config_from(header)

    def spec(self) -> ModelSpec:
        scale = self.embedding_multiplier
        return replace(super().spec(), embedding_scale=scale, logit_scale=1 / self.logits_scaling)

    def layer(self, index: int, prefix: str) -> LayerSpec:
        bias = self.attention_bias
        attention = self.attention(prefix, qkv_bias=bias, out_bias=bias)
        return LayerSpec(
            replace(attention, scale=self.attention_multiplier),
            self.mlp(prefix, bias=self.mlp_bias),
            residual_scale=self.residual_multiplier,
        )
