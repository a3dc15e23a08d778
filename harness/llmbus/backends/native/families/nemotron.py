"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention, an MLP and experts."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec

from llmbus.backends.native.families import mamba2
from llmbus.backends.native.families.family import ExpertCount, Family, Heads, Layers, Size, Taps
from llmbus.backends.native.spec import (
    AttentionSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    SelectiveScanSpec,
    Vector,
)
from llmbus.kernels.operations import Activation
from llmbus.model_files.gguf.metadata import GgufMetadata
from llmbus.protocol.errors import NotFused

_LayerType = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
_LETTERS: dict[str, _LayerType] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class NemotronH(Family, kw_only=True):
    num_hidden_layers: Layers = 1  # The list or the pattern of layers overrides it.
    layers_block_type: list[_LayerType] | None = None
    hybrid_override_pattern: str = "ME*-"
    intermediate_size: Size = 21_504
    num_key_value_heads: Heads | None = 8
    head_dim: Heads | None = 128
    max_position_embeddings: Size = 4096
    layer_norm_epsilon: float = 1e-5
    mlp_bias: bool = False
    mamba_num_heads: Heads = 128
    mamba_head_dim: Heads = 64
    ssm_state_size: Heads = 128
    n_groups: Heads = 8
    conv_kernel: Taps = 4
    use_conv_bias: bool = True
    use_bias: bool = False  # It concerns the projections of Mamba-2.
    time_step_limit: list[Any] | None = None
    n_routed_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True
    n_group: ExpertCount = 1
    topk_group: ExpertCount = 1
    n_shared_experts: Literal[1] = 1
    attention_bias: Literal[False] = False
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"

    EMBEDDING: ClassVar[str] = "model.embeddings"
    FINAL_NORM: ClassVar[str] = "model.norm_f"
    UNUSED: ClassVar = {
        *("chunk_size", "expand", "hidden_dropout", "norm_eps", "num_logits_to_keep"),
        *("rescale_prenorm_residual", "residual_in_fp32", "use_mamba_kernels", "mamba_proj_bias"),
        *("time_step_min", "time_step_max", "time_step_floor", "time_step_rank"),
        *("attention_head_dim", "num_query_groups", "mamba_num_groups", "mamba_state_dim"),
        *("mamba_ssm_cache_dtype", "moe_shared_expert_overlap"),
        *("num_nextn_predict_layers", "mtp_hybrid_override_pattern", "mtp_layers_block_type"),
    }
    GGUF_INTERLEAVES: ClassVar[bool] = True
    GGUF_NAMES: ClassVar = mamba2.gguf_names("mixer") | {
        "model.embeddings": "token_embd",
        "norm": "attn_norm",
        "mixer.q_proj": "attn_q",
        "mixer.k_proj": "attn_k",
        "mixer.v_proj": "attn_v",
        "mixer.o_proj": "attn_output",
        "mixer.up_proj": "ffn_up",
        "mixer.down_proj": "ffn_down",
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.experts.up_proj": "ffn_up_exps",
        "mixer.experts.down_proj": "ffn_down_exps",
        "mixer.shared_experts.up_proj": "ffn_up_shexp",
        "mixer.shared_experts.down_proj": "ffn_down_shexp",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
        "model.norm_f": "output_norm",
        "lm_head": "output",
    }
    GGUF_KEYS: ClassVar = Family.GGUF_KEYS | {
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
        "ssm.state_size": "ssm_state_size",
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "moe_latent_size": "moe_latent_size",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header) | {"rope_parameters": None}
        count = config["num_hidden_layers"] - (mtp_layers := header.take("nextn_predict_layers", 0))
        header.drop_layers(count, mtp_layers)
        # These are lists by layer, with 0 for a layer of another kind.
        kv_heads, widths = config["num_key_value_heads"], config["intermediate_size"]
        mlp = "moe" if header.has_in_a_layer("ffn_gate_inp.weight") else "mlp"
        kinds = [
            "attention" if kv_heads[i] else mlp if widths[i] else "mamba" for i in range(count)
        ]
        if "layer_norm_epsilon" not in config:
            config["layer_norm_epsilon"] = config["rms_norm_eps"]
        return config | {
            "layers_block_type": kinds,
            "num_key_value_heads": max(kv_heads) or None,
            "intermediate_size": max(1, *widths),
            "mamba_head_dim": header.take("ssm.inner_size") // config["mamba_num_heads"],
            "use_conv_bias": header.has_in_a_layer("ssm_conv1d.bias"),
            "mlp_bias": header.has_in_a_layer("ffn_up.bias"),
        }

    def __post_init__(self) -> None:
        if not self.layers_block_type:
            self.layers_block_type = [_LETTERS[each] for each in self.hybrid_override_pattern]
        self.num_hidden_layers = msgspec.convert(len(self.layers_block_type), Layers)
        self.rms_norm_eps = self.layer_norm_epsilon

    def layer(self, index: int, prefix: str) -> LayerSpec:
        assert self.layers_block_type
        module, norm = f"{prefix}.mixer", self.norm(f"{prefix}.norm")
        match self.layers_block_type[index]:
            case "mlp":
                return LayerSpec(None, self.plain_mlp(module, self.intermediate_size, norm))
            case "moe":
                return LayerSpec(None, self.mixture(module, norm))
            case "attention" | "full_attention":
                return LayerSpec(self.attention_without_rope(prefix, norm), None)
            case _:
                return LayerSpec(self.mamba(module, norm), None)

    def attention_without_rope(self, prefix: str, norm: Vector) -> AttentionSpec:
        attention = self.attention(prefix, module="mixer")
        return replace(attention, qkv=replace(attention.qkv, norm=norm), rope=None)

    def mamba(self, module: str, norm: Vector) -> SelectiveScanSpec:
        return mamba2.Mamba2(
            heads=self.mamba_num_heads,
            groups=self.n_groups,
            state_dim=self.ssm_state_size,
            head_dim=self.mamba_head_dim,
            taps=self.conv_kernel,
            convolution_bias=self.use_conv_bias,
            projection_bias=self.use_bias,
            time_step_limit=self.time_step_limit,
        ).block(self, module, norm)

    def plain_mlp(self, prefix: str, width: int, norm: Vector) -> MlpSpec:
        return _ungated_mlp(prefix, self.hidden_size, width, norm, bias=self.mlp_bias)

    def mixture(self, module: str, norm: Vector) -> ExpertsSpec:
        count, top_k = self.n_routed_experts, self.num_experts_per_tok
        size, rest = divmod(count, self.n_group)
        if rest or size < 2 or self.topk_group > self.n_group or top_k > self.topk_group * size:
            raise NotFused("the groups of experts do not fit the experts")
        router = replace(
            self.router(f"{module}.gate", count, top_k, norm),
            sigmoid=True,
            normalises=self.norm_topk_prob,
            epsilon=1e-20,
            scale=self.routed_scaling_factor,
            bias=Vector(f"{module}.gate.e_score_correction_bias", (count,)),
            groups=self.n_group,
            top_groups=self.topk_group,
        )
        latent, outer = None, self.moe_latent_size or self.hidden_size
        if self.moe_latent_size:
            bias = self.mlp_bias
            latent = LatentSpec(
                self.input_projection({f"{module}.fc1_latent_proj": outer}, norm, bias=bias),
                self.output_projection(f"{module}.fc2_latent_proj", outer, bias=bias),
            )
        width, own_norm = self.moe_intermediate_size, None if latent else norm
        experts = (
            _ungated_mlp(f"{module}.experts.{e}", outer, width, own_norm) for e in range(count)
        )
        shared_width = self.moe_shared_expert_intermediate_size
        shared = self.plain_mlp(f"{module}.shared_experts", shared_width, norm)
        return ExpertsSpec(router, tuple(experts), shared=shared, latent=latent)


def _ungated_mlp(
    prefix: str, outer: int, width: int, norm: Vector | None, *, bias: bool = False
) -> MlpSpec:
    activation = Activation.SQUARED_RELU
    return MlpSpec(
        LinearSpec(((f"{prefix}.up_proj", width),), outer, bias, norm),
        LinearSpec(((f"{prefix}.down_proj", outer),), width, bias, activation=activation),
    )
