"""Mistral 7B and Nemo. Their GGUF files call themselves Llama."""

from llmbus.backends.native.families.dense import Dense, Size
from llmbus.backends.native.spec import LayerSpec


class Mistral(Dense, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(index, window=self.sliding_window), self.mlp(index))
