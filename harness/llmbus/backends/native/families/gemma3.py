"""Gemma 3: five sliding-window layers to each full one, and a norm on both sides of each block."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from llmbus.backends.native.families.family import (
    AttentionTypes,
    Family,
    Heads,
    Layers,
    Positive,
    Size,
)
from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from llmbus.kernels.operations import Activation
from llmbus.model_files.gguf.metadata import GgufMetadata
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

SLIDING, FULL = "sliding_attention", "full_attention"
_LAYERS_OF_27B = 62


class Gemma(Family, kw_only=True):
    """What Gemma 3 and 4 share."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Heads = 8
    num_key_value_heads: Heads | None = 4
    head_dim: Heads | None = 256
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: Size | None = 4096
    layer_types: AttentionTypes | None = None
    final_logit_softcapping: Positive | None = None
    partial_rotary_factor: None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    ACTIVATION: ClassVar[Activation] = Activation.GELU
    GGUF_NAMES: ClassVar = Family.GGUF_NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    GGUF_KEYS: ClassVar = Family.GGUF_KEYS | {
        "attention.sliding_window": "sliding_window",
        "final_logit_softcapping": "final_logit_softcapping",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = {"sliding_window": None} | super().config_from(header)
        sliding = {"rope_theta": header.take("rope.freq_base_swa", 1e4)}
        config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: sliding}
        return config

    def spec(self) -> ModelSpec:
        scale, cap = self.hidden_size**0.5, self.final_logit_softcapping
        return replace(super().spec(), embedding_scale=scale, logit_cap=cap)

    def normed(
        self, prefix: str, attention: AttentionSpec, mlp: MlpSpec | ExpertsSpec
    ) -> LayerSpec:
        """Makes a layer of the two blocks, with a norm after each."""
        norms = (
            self.norm(f"{prefix}.post_{part}_layernorm") for part in ("attention", "feedforward")
        )
        return LayerSpec(attention, mlp, next(norms), next(norms))

    def attention_of(self, kind: str, prefix: str) -> AttentionSpec:
        bias, window = self.attention_bias, self.sliding_window if kind == SLIDING else None
        attention = self.attention(
            prefix, qkv_bias=bias, out_bias=bias, head_norms=True, window=window
        )
        return replace(attention, rope=self.rope_of(kind))

    def dense(self, prefix: str, width: int) -> MlpSpec:
        return self.gated_mlp(
            f"{prefix}.mlp", width, self.norm(f"{prefix}.pre_feedforward_layernorm")
        )

    def rope(self) -> Rope:
        return self.rope_of(FULL)

    def rope_of(self, kind: str) -> Rope:
        raise NotImplementedError

    def rope_fields(self, kind: str) -> dict[str, Any]:
        ropes = self.rope_parameters or {}
        if unknown := ropes.keys() - {SLIDING, FULL}:
            raise NotFused(f"it does not know the rope's {shorten(min(unknown))}")
        return dict(ropes.get(kind) or {})


class Gemma3(Gemma, kw_only=True):
    vocab_size: Size = 262_208
    num_hidden_layers: Layers = 26
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Layers = 6
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    use_bidirectional_attention: Literal[False] | None = False

    NORM_OFFSET: ClassVar[float] = 1.0

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header)
        # A GGUF file does not store the query scale, so llama.cpp too goes by the layer count.
        is_27b = config.get("num_hidden_layers") == _LAYERS_OF_27B
        width = config["hidden_size"] // config["num_attention_heads"]
        return config | {"query_pre_attn_scalar": width if is_27b else config["head_dim"]}

    def layer(self, index: int, prefix: str) -> LayerSpec:
        kind = SLIDING if (index + 1) % self.sliding_window_pattern else FULL
        attention = self.attention_of(self.layer_types[index] if self.layer_types else kind, prefix)
        attention = replace(attention, scale=self.query_pre_attn_scalar**-0.5, bidirectional=True)
        return self.normed(prefix, attention, self.dense(prefix, self.intermediate_size))

    def rope_of(self, kind: str) -> Rope:
        given = self.rope_fields(kind)
        if kind == SLIDING:
            return self.rope_from({"rope_theta": self.rope_local_base_freq} | given)
        return self.rope_from(given | (self.rope_scaling or {}))
