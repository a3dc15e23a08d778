"""Granite 4: Mamba-2 or attention, and then an MLP that experts may join."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from llmbus.backends.native.families import mamba2
from llmbus.backends.native.families.family import Count, Heads, Size, Taps
from llmbus.backends.native.families.granite import Granite
from llmbus.backends.native.spec import (
    AttentionSpec,
    ExpertsSpec,
    JointModule,
    LayerSpec,
    MlpSpec,
    SelectiveScanSpec,
    Vector,
)
from llmbus.kernels.operations import MAX_EXPERTS
from llmbus.model_files.gguf.metadata import GgufMetadata

_LayerType = Literal["mamba", "linear_attention", "attention", "full_attention"]


class Granite4(Granite, kw_only=True):
    layer_types: list[_LayerType] | None = None
    position_embedding_type: Literal["rope", "nope"] | None = None
    shared_intermediate_size: Size = 1024
    num_local_experts: Annotated[int, Meta(ge=0, le=MAX_EXPERTS)] = 8
    num_experts_per_tok: Count = 2
    mamba_n_heads: Heads = 128
    mamba_n_groups: Heads = 1
    mamba_d_state: Heads = 256
    mamba_d_head: Heads | Literal["auto"] = "auto"
    mamba_d_conv: Taps = 4
    mamba_expand: Heads = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: list[Any] | None = None
    mlp_bias: Literal[False] = False
    normalization_function: Literal["rmsnorm"] = "rmsnorm"

    UNUSED: ClassVar = {"mamba_chunk_size", "init_method", "time_step_min", "time_step_max"}
    GGUF_NAMES: ClassVar = (
        Granite.GGUF_NAMES
        | mamba2.gguf_names("mamba")
        | {
            "shared_mlp.gate_proj": "ffn_gate_shexp ffn_gate",
            "shared_mlp.up_proj": "ffn_up_shexp ffn_up",
            "shared_mlp.output_linear": "ffn_down_shexp ffn_down",
            "block_sparse_moe.router": "ffn_gate_inp",
            "block_sparse_moe.experts.gate_proj": "ffn_gate_exps ffn_gate_up_exps",
            "block_sparse_moe.experts.up_proj": "ffn_up_exps ffn_gate_up_exps",
            "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        }
    )
    GGUF_KEYS: ClassVar = Granite.GGUF_KEYS | {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_feed_forward_length": "shared_intermediate_size",
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
        "ssm.state_size": "mamba_d_state",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        has_rope = header.take("rope.scaling.finetuned", default=True)
        config = {"num_local_experts": 0} | super().config_from(header)
        kv_heads = config["num_key_value_heads"]  # a list by layer, with 0 for Mamba-2
        return config | {
            "position_embedding_type": "rope" if has_rope else "nope",
            "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
            "num_key_value_heads": max(kv_heads) or None,
            "mamba_d_head": header.take("ssm.inner_size") // config["mamba_n_heads"] or "auto",
            "mamba_conv_bias": header.has_in_a_layer("ssm_conv1d.bias"),
            "attention_bias": header.has_in_a_layer("attn_output.bias"),
        }

    def layer(self, index: int, prefix: str) -> LayerSpec:
        layer = replace(super().layer(index, prefix), mlp=self.feed_forward(prefix))
        if not self.layer_types or self.layer_types[index] in ("mamba", "linear_attention"):
            return replace(layer, mixer=self.mamba(prefix))
        if self.position_embedding_type == "rope":
            return layer
        assert isinstance(layer.mixer, AttentionSpec)
        return replace(layer, mixer=replace(layer.mixer, rope=None))

    def mamba(self, prefix: str) -> SelectiveScanSpec:
        usual_dim = self.mamba_expand * self.hidden_size // self.mamba_n_heads
        return mamba2.Mamba2(
            heads=self.mamba_n_heads,
            groups=self.mamba_n_groups,
            state_dim=self.mamba_d_state,
            head_dim=usual_dim if self.mamba_d_head == "auto" else self.mamba_d_head,
            taps=self.mamba_d_conv,
            convolution_bias=self.mamba_conv_bias,
            projection_bias=self.mamba_proj_bias,
            time_step_limit=self.time_step_limit,
        ).block(self, f"{prefix}.mamba", self.norm(f"{prefix}.input_layernorm"))

    def feed_forward(self, prefix: str) -> MlpSpec | ExpertsSpec:
        norm, count = self.norm(f"{prefix}.post_attention_layernorm"), self.num_local_experts
        shared, module = self.shared_mlp(f"{prefix}.shared_mlp", norm), f"{prefix}.block_sparse_moe"
        if not count:
            return shared
        router = self.router(f"{module}.router", count, self.num_experts_per_tok, norm)
        experts = self.experts(module, count, self.intermediate_size, norm)
        return ExpertsSpec(router, experts, shared=shared)

    def shared_mlp(self, prefix: str, norm: Vector) -> MlpSpec:
        names = "gate_proj", "up_proj", "output_linear"
        mlp = self.gated_mlp(prefix, self.shared_intermediate_size, norm, names)
        joint = JointModule(f"{prefix}.input_linear", parts=2)
        return replace(mlp, gate_up=replace(mlp.gate_up, joints=(joint,)))
