"""Qwen3.5, dense and with experts: three layers of the gated delta rule to each of attention."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from llmbus.backends.native.families.family import ExpertCount, Family, Heads, Layers, Size, Taps
from llmbus.backends.native.families.qwen import GGUF_EXPERT_KEYS
from llmbus.backends.native.mtp.spec import ModelSpecWithMtp, MtpSpec
from llmbus.backends.native.spec import (
    DeltaRuleSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Vector,
)
from llmbus.model_files.gguf.metadata import GgufMetadata


class Qwen35(Family, kw_only=True):
    num_key_value_heads: Heads | None = 4
    head_dim: Heads | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Layers = 4
    linear_conv_kernel_dim: Taps = 4
    linear_num_key_heads: Heads = 16
    linear_num_value_heads: Heads = 32
    linear_key_head_dim: Heads = 128
    linear_value_head_dim: Heads = 128
    # These two fields are our own, and `config_from` sets them for GGUF files.
    tiled_value_heads: bool = False
    mtp_follows_layers: bool = False  # The MTP layer is stored as if it were the decoder's next.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"
    mamba_ssm_dtype: Literal["float32"] = "float32"
    mlp_only_layers: tuple[()] = ()

    # These describe the multi-token prediction layers. Their tensors show whether there are any.
    UNUSED: ClassVar = {"mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"}
    NORM_OFFSET: ClassVar[float] = 1.0
    ROPE_FIELDS: ClassVar = {"partial_rotary_factor"}
    MROPE: ClassVar = (11, 11, 10), True
    GGUF_NAMES: ClassVar = Family.GGUF_NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv attn_qkv_gate",
        "linear_attn.in_proj_z": "attn_gate attn_qkv_gate",
        "linear_attn.in_proj_b": "ssm_beta ssm_beta_alpha",
        "linear_attn.in_proj_a": "ssm_alpha ssm_beta_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "mtp.pre_fc_norm_embedding": "nextn.enorm",
        "mtp.pre_fc_norm_hidden": "nextn.hnorm",
        "mtp.fc": "nextn.eh_proj",
        "mtp.norm": "nextn.shared_head_norm",
    }
    GGUF_KEYS: ClassVar = Family.GGUF_KEYS | {
        "full_attention_interval": "full_attention_interval",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "ssm.state_size": "linear_key_head_dim",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header) | {"tiled_value_heads": True}
        config["partial_rotary_factor"] = None
        heads = config["linear_num_value_heads"]
        config["linear_value_head_dim"] = header.take("ssm.inner_size") // heads
        config["num_hidden_layers"] -= (mtp_layers := header.take("nextn_predict_layers", 0))
        header.drop_layers(config["num_hidden_layers"], mtp_layers)
        config["mtp_follows_layers"] = True
        if recurrent := header.take("attention.recurrent_layers"):
            config["layer_types"] = [f"{'linear' if r else 'full'}_attention" for r in recurrent]
        return config

    def spec(self) -> ModelSpec:
        return ModelSpecWithMtp.of(super().spec(), self.mtp)

    def mtp(self) -> MtpSpec:
        """Describes the first multi-token prediction layer, which drafts every token."""
        root, prefix = "model.mtp", "model.mtp.layers.0"
        if self.mtp_follows_layers:
            prefix = f"model.layers.{self.num_hidden_layers}"
            root = f"{prefix}.mtp"
        bias = self.attention_bias
        attention = self.attention(
            prefix, qkv_bias=bias, out_bias=bias, head_norms=True, gated=True
        )
        _, keys, values = attention.qkv.modules
        return MtpSpec(
            embedding_norm=self.norm(f"{root}.pre_fc_norm_embedding"),
            hidden_norm=self.norm(f"{root}.pre_fc_norm_hidden"),
            projection=self.output_projection(f"{root}.fc", 2 * self.hidden_size),
            layer=LayerSpec(attention, self.feed_forward(prefix)),
            cache_projection=replace(attention.qkv, modules=(keys, keys, values)),
            norm=self.norm(f"{root}.norm"),
        )

    def layer(self, index: int, prefix: str) -> LayerSpec:
        attends = (index + 1) % self.full_attention_interval == 0
        if self.layer_types:
            attends = self.layer_types[index] == "full_attention"
        if not attends:
            return LayerSpec(self.delta_rule(prefix), self.feed_forward(prefix))
        bias = self.attention_bias
        attention = self.attention(
            prefix, qkv_bias=bias, out_bias=bias, head_norms=True, gated=True
        )
        return LayerSpec(attention, self.feed_forward(prefix))

    def feed_forward(self, prefix: str) -> MlpSpec | ExpertsSpec:
        return self.mlp(prefix)

    def delta_rule(self, prefix: str) -> DeltaRuleSpec:
        module, heads = f"{prefix}.linear_attn", self.linear_num_value_heads
        values = heads * self.linear_value_head_dim
        channels = 2 * self.linear_num_key_heads * self.linear_key_head_dim + values
        outputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
        in_proj = {f"{module}.in_proj_{part}": size for part, size in outputs.items()}
        return DeltaRuleSpec(
            in_proj=self.input_projection(in_proj, self.norm(f"{prefix}.input_layernorm")),
            out=self.output_projection(f"{module}.out_proj", values),
            heads=heads,
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            convolution=Vector(f"{module}.conv1d.weight", (channels, self.linear_conv_kernel_dim)),
            log_rates=Vector(f"{module}.A_log", (heads,)),
            time_bias=Vector(f"{module}.dt_bias", (heads,)),
            norm=Vector(f"{module}.norm.weight", (self.linear_value_head_dim,)),
            tiled=self.tiled_value_heads,
        )


class Qwen35Moe(Qwen35, kw_only=True):
    num_key_value_heads: Heads | None = 2
    intermediate_size: Size = 1  # unused
    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: Literal[True] = True

    GGUF_KEYS: ClassVar = (
        Qwen35.GGUF_KEYS
        | GGUF_EXPERT_KEYS
        | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
    )

    def feed_forward(self, prefix: str) -> ExpertsSpec:
        norm, mlp = self.norm(f"{prefix}.post_attention_layernorm"), f"{prefix}.mlp"
        return ExpertsSpec(
            self.router(f"{mlp}.gate", self.num_experts, self.num_experts_per_tok, norm),
            self.experts(mlp, self.num_experts, self.moe_intermediate_size, norm),
            shared=self.gated_mlp(
                f"{mlp}.shared_expert", self.shared_expert_intermediate_size, norm
            ),
            shared_gate=self.input_projection({f"{mlp}.shared_expert_gate": 1}, norm),
        )
