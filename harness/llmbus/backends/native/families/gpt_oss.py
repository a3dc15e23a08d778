"""gpt-oss: attention with sinks, every other layer within a window, and experts with biases."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from llmbus.backends.native.families.family import (
    AttentionTypes,
    ExpertCount,
    Family,
    Heads,
    Size,
)
from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import ExpertsSpec, JointModule, LayerSpec, MlpSpec, Vector
from llmbus.kernels.operations import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation
from llmbus.model_files.gguf.metadata import GgufMetadata

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOss(Family, kw_only=True):
    num_key_value_heads: Heads | None = 8
    head_dim: Heads | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150_000.0
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: AttentionTypes | None = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: ExpertCount = 4
    # The kernels have one value of each of these.
    swiglu_limit: Annotated[float, Meta(ge=SWIGLU_LIMIT, le=SWIGLU_LIMIT)] = SWIGLU_LIMIT
    swiglu_alpha: Annotated[float, Meta(ge=SWIGLU_ALPHA, le=SWIGLU_ALPHA)] = SWIGLU_ALPHA

    ACTIVATION: ClassVar[Activation] = Activation.CLAMPED_SILU
    STACKS_INPUTS_FIRST: ClassVar[bool] = True
    UNUSED: ClassVar = {"experts_per_token", "initial_context_length"}
    GGUF_NAMES: ClassVar = Family.GGUF_NAMES | {
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    }
    GGUF_KEYS: ClassVar = Family.GGUF_KEYS | {
        "attention.sliding_window": "sliding_window",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header)
        # Older converters left this out, although the model was trained so.
        config["rope_parameters"].setdefault("truncate", False)
        return config

    def rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters
        return super().rope() if given else self.rope_from(_USUAL_ROPE)

    def layer(self, index: int, prefix: str) -> LayerSpec:
        slides = index % 2 == 0
        if self.layer_types:
            slides = self.layer_types[index] == "sliding_attention"
        bias, window = self.attention_bias, self.sliding_window if slides else None
        attention = self.attention(prefix, qkv_bias=bias, out_bias=bias, window=window)
        sinks = Vector(f"{prefix}.self_attn.sinks", (attention.heads,))

        norm, count = self.norm(f"{prefix}.post_attention_layernorm"), self.num_local_experts
        router = self.router(f"{prefix}.mlp.router", count, self.num_experts_per_tok, norm)
        router = replace(router, logits=replace(router.logits, bias=True))
        experts = tuple(self.expert(f"{prefix}.mlp.experts.{e}", norm) for e in range(count))
        return LayerSpec(replace(attention, sinks=sinks), ExpertsSpec(router, experts))

    def expert(self, prefix: str, norm: Vector) -> MlpSpec:
        """Describes an expert, whose rows for the gate and for what it gates alternate."""
        mlp = self.gated_mlp(prefix, self.intermediate_size, norm, bias=True)
        joint = JointModule(f"{prefix}.gate_up_proj", parts=2, turns=self.intermediate_size)
        return replace(mlp, gate_up=replace(mlp.gate_up, joints=(joint,)))
