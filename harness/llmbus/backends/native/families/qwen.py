"""Qwen2, 2.5 and 3, dense and with experts, and the text models of Qwen-VL."""

from typing import Any, ClassVar, Literal

from llmbus.backends.native.families.family import (
    AttentionTypes,
    ExpertCount,
    Family,
    Heads,
    Layers,
    Size,
)
from llmbus.backends.native.spec import ExpertsSpec, LayerSpec
from llmbus.model_files.gguf.metadata import GgufMetadata

GGUF_EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


class Qwen2(Family, kw_only=True):
    num_key_value_heads: Heads | None = 32
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: AttentionTypes | None = None
    use_mrope: Literal[False] = False

    def layer(self, index: int, prefix: str) -> LayerSpec:
        attention = self.attention(prefix, qkv_bias=True, window=self.window(index))
        return LayerSpec(attention, self.mlp(prefix))

    def window(self, index: int) -> int | None:
        slides = index >= self.max_window_layers
        if self.layer_types:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2VL(Qwen2, kw_only=True):
    num_key_value_heads: Heads | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    max_window_layers: int = 80

    MROPE: ClassVar = (16, 24, 24), False


class Qwen3(Qwen2, kw_only=True):
    head_dim: Heads | None = 128
    attention_bias: bool = False

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        header.take("n_deepstack_layers")  # It matters only for images.
        return super().config_from(header)

    def layer(self, index: int, prefix: str) -> LayerSpec:
        bias, window = self.attention_bias, self.window(index)
        attention = self.attention(
            prefix, qkv_bias=bias, out_bias=bias, head_norms=True, window=window
        )
        return LayerSpec(attention, self.mlp(prefix))


class Qwen3VL(Qwen3, kw_only=True):
    max_position_embeddings: Size = 128_000
    rope_theta: float = 5e5
    use_sliding_window: Literal[False] = False

    MROPE: ClassVar = (24, 20, 20), True


class Qwen3Moe(Qwen3, kw_only=True):
    num_key_value_heads: Heads | None = 4
    head_dim: Heads | None = None
    use_sliding_window: Literal[False] = False
    moe_intermediate_size: Size = 768
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # transformers 5 saves `num_experts` so.
    num_experts_per_tok: ExpertCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Layers = 1
    mlp_only_layers: list[int] | None = None
    shared_expert_intermediate_size: Literal[0] = 0
    qkv_bias: Literal[False] = False
    use_qk_norm: Literal[True] = True

    GGUF_KEYS: ClassVar = Family.GGUF_KEYS | GGUF_EXPERT_KEYS

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        header.allow("expert_shared_feed_forward_length", 0)
        return super().config_from(header) | {"norm_topk_prob": True}

    def layer(self, index: int, prefix: str) -> LayerSpec:
        dense = super().layer(index, prefix)
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return dense
        norm, count = (
            self.norm(f"{prefix}.post_attention_layernorm"),
            self.num_local_experts or self.num_experts,
        )
        top_k = self.num_experts_per_tok
        router = self.router(
            f"{prefix}.mlp.gate", count, top_k, norm, normalises=self.norm_topk_prob
        )
        experts = self.experts(f"{prefix}.mlp", count, self.moe_intermediate_size, norm)
        return LayerSpec(dense.mixer, ExpertsSpec(router, experts))


class Qwen3VLMoe(Qwen3Moe, kw_only=True):
    max_position_embeddings: Size = 128_000
    rope_theta: float = 5e5
    norm_topk_prob: Literal[True] = True

    MROPE: ClassVar = Qwen3VL.MROPE
