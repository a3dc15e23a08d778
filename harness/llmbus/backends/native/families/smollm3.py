"""SmolLM3: a Llama in which every fourth layer has no rope."""

from dataclasses import replace
from typing import ClassVar, Literal

from llmbus.backends.native.families.family import Heads, Layers, Size
from llmbus.backends.native.families.llama import Llama
from llmbus.backends.native.spec import LayerSpec


class SmolLM3(Llama, kw_only=True):
    num_attention_heads: Heads = 16
    num_key_value_heads: Heads | None = 4
    max_position_embeddings: Size = 32_768
    tie_word_embeddings: bool = True
    rope_theta: float = 2e6
    no_rope_layers: list[int | bool] | None = None  # true where a layer does have one
    no_rope_layer_interval: Layers = 4
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention"]] | None = None

    UNUSED: ClassVar = {"max_window_layers"}
    GGUF_KEYS: ClassVar = Llama.GGUF_KEYS | {"attention.rope_pattern": "no_rope_layers"}

    def layer(self, index: int, prefix: str) -> LayerSpec:
        layer, listed = super().layer(index, prefix), self.no_rope_layers
        if listed[index] if listed else (index + 1) % self.no_rope_layer_interval:
            return layer
        bias = self.attention_bias
        attention = self.attention(prefix, qkv_bias=bias, out_bias=bias)
        return replace(layer, mixer=replace(attention, rope=None))
