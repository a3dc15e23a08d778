"""LFM2, dense and with experts: mostly short, gated convolutions."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from llmbus.backends.native.families.family import Count, ExpertCount, Family, Heads, Size, Taps
from llmbus.backends.native.families.qwen import GGUF_EXPERT_KEYS
from llmbus.backends.native.spec import (
    AttentionSpec,
    ConvolutionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Vector,
)
from llmbus.kernels.formats import round_up
from llmbus.model_files.gguf.metadata import GgufMetadata

_MLP = "w1", "w3", "w2"
_SIGMOID = 2  # This is a GGUF file's number for a router that uses a sigmoid.


class _Lfm2(Family, kw_only=True):
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Size = 128_000
    norm_eps: float = 1e-5
    rope_theta: float = 1e6
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # It overrides `tie_word_embeddings`.
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None
    conv_bias: bool = False
    conv_L_cache: Taps = 3
    use_pos_enc: Literal[True] = True
    block_use_swiglu: Literal[True] = True

    FINAL_NORM: ClassVar[str] = "model.embedding_norm"
    UNUSED: ClassVar = {
        *("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "theta"),
        *("block_mlp_init_scale", "block_out_init_scale", "block__name_mlp"),
        *("block_use_xavier_init", "conv_use_xavier_init"),
    }
    GGUF_NAMES: ClassVar = Family.GGUF_NAMES | {
        "model.embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        "feed_forward.experts.w1": "ffn_gate_exps ffn_gate_up_exps",
        "feed_forward.experts.w3": "ffn_up_exps ffn_gate_up_exps",
        "feed_forward.experts.w2": "ffn_down_exps",
    }
    GGUF_KEYS: ClassVar = Family.GGUF_KEYS | {
        "attention.layer_norm_rms_epsilon": "norm_eps",
        "shortconv.l_cache": "conv_L_cache",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header)
        kv_heads = config["num_key_value_heads"]  # a list by layer, with 0 for a convolution
        kinds = ["full_attention" if heads else "conv" for heads in kv_heads]
        return config | {"num_key_value_heads": max(kv_heads), "layer_types": kinds}

    def __post_init__(self) -> None:
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding

    def spec(self) -> ModelSpec:
        return replace(super().spec(), epsilon=self.norm_eps)

    def layer(self, index: int, prefix: str) -> LayerSpec:
        attends = self.full_attn_idxs is None or index in self.full_attn_idxs
        if self.layer_types:
            attends = self.layer_types[index] == "full_attention"
        norm = self.norm(f"{prefix}.operator_norm")
        mixer = (
            self.renamed_attention(prefix, norm)
            if attends
            else self.convolution(f"{prefix}.conv", norm)
        )
        return LayerSpec(
            mixer,
            self.feed_forward(index, f"{prefix}.feed_forward", self.norm(f"{prefix}.ffn_norm")),
        )

    def feed_forward(self, index: int, prefix: str, norm: Vector) -> MlpSpec | ExpertsSpec:
        raise NotImplementedError

    def renamed_attention(self, prefix: str, norm: Vector) -> AttentionSpec:
        attention, module = self.attention(prefix), f"{prefix}.self_attn"
        return replace(
            attention,
            qkv=replace(attention.qkv, norm=norm),
            out=self.output_projection(f"{module}.out_proj", attention.out.inputs),
            query_norm=self.norm(f"{module}.q_layernorm", attention.head_dim),
            key_norm=self.norm(f"{module}.k_layernorm", attention.head_dim),
        )

    def convolution(self, prefix: str, norm: Vector) -> ConvolutionSpec:
        width, bias = self.hidden_size, self.conv_bias
        return ConvolutionSpec(
            self.input_projection({f"{prefix}.in_proj": 3 * width}, norm, bias=bias),
            self.output_projection(f"{prefix}.out_proj", width, bias=bias),
            Vector(f"{prefix}.conv.weight", (width, self.conv_L_cache)),
            Vector(f"{prefix}.conv.bias", (width,)) if bias else None,
        )


class Lfm2(_Lfm2, kw_only=True):
    intermediate_size: Size = 12_288
    block_ff_dim: Size | None = None  # It overrides `intermediate_size`.
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        return super().config_from(header) | {"block_auto_adjust_ff_dim": False}

    def feed_forward(self, index: int, prefix: str, norm: Vector) -> MlpSpec:
        width = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if self.block_ffn_dim_multiplier is not None:
                width = round_up(int(self.block_ffn_dim_multiplier * width), self.block_multiple_of)
        return self.gated_mlp(prefix, width, norm, _MLP)


class Lfm2Moe(_Lfm2, kw_only=True):
    num_dense_layers: Count = 2
    num_experts: ExpertCount = 32
    num_experts_per_tok: ExpertCount = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True

    GGUF_KEYS: ClassVar = (
        _Lfm2.GGUF_KEYS | GGUF_EXPERT_KEYS | {"leading_dense_block_count": "num_dense_layers"}
    )

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        header.allow("expert_gating_func", _SIGMOID)
        return super().config_from(header)

    def feed_forward(self, index: int, prefix: str, norm: Vector) -> MlpSpec | ExpertsSpec:
        if index < self.num_dense_layers:
            return self.gated_mlp(prefix, self.intermediate_size, norm, _MLP)
        count = self.num_experts
        router = replace(
            self.router(f"{prefix}.gate", count, self.num_experts_per_tok, norm),
            sigmoid=True,
            normalises=self.norm_topk_prob,
            epsilon=1e-6,
            scale=self.routed_scaling_factor,
            bias=Vector(f"{prefix}.expert_bias", (count,)) if self.use_expert_bias else None,
        )
        return ExpertsSpec(
            router, self.experts(prefix, count, self.moe_intermediate_size, norm, _MLP)
        )
