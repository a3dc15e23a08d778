"""Llama 1 to 3, and the many models that are saved as one, such as SmolLM2."""

from typing import ClassVar

from llmbus.backends.native.families.family import Family, Heads
from llmbus.backends.native.spec import LayerSpec


class Llama(Family, kw_only=True):
    num_attention_heads: Heads = 32
    attention_bias: bool = False
    mlp_bias: bool = False

    GGUF_INTERLEAVES: ClassVar[bool] = True

    def layer(self, index: int, prefix: str) -> LayerSpec:
        bias = self.attention_bias
        attention = self.attention(prefix, qkv_bias=bias, out_bias=bias)
        return LayerSpec(attention, self.mlp(prefix, bias=self.mlp_bias))
