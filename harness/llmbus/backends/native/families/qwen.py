"""Qwen2, 2.5 and 3."""

from typing import Literal

from llmbus.backends.native.families.dense import Dense, Size
from llmbus.backends.native.spec import LayerSpec


class _Qwen(Dense, kw_only=True):
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    use_mrope: Literal[False] = False

    def window(self, index: int) -> int | None:
        slides = index >= self.max_window_layers
        if self.layer_types:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2(_Qwen, kw_only=True):
    def layer(self, index: int) -> LayerSpec:
        attention = self.attention(index, qkv_bias=True, window=self.window(index))
        return LayerSpec(attention, self.mlp(index))


class Qwen3(_Qwen, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        bias, window = self.attention_bias, self.window(index)
        attention = self.attention(
            index, qkv_bias=bias, out_bias=bias, head_norms=True, window=window
        )
        return LayerSpec(attention, self.mlp(index))
