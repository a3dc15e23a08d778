"""Gemma 4: Gemma 3's layers, with per-layer embeddings, shared keys and values, or experts."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from llmbus.backends.native.families.family import AttentionTypes, Count, ExpertCount, Heads, Size
from llmbus.backends.native.families.gemma3 import FULL, SLIDING, Gemma
from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    PerLayerEmbedding,
    PerLayerSpec,
    Vector,
)
from llmbus.model_files.gguf.metadata import GgufMetadata
from llmbus.protocol.errors import NotFused


class _LayerSizes(Struct, forbid_unknown_fields=True):
    head_dim: Heads | None = None
    num_key_value_heads: Heads | None = None


class Gemma4(Gemma, kw_only=True):
    layer_types: AttentionTypes
    rope_parameters: dict[str, Any]
    rope_scaling: None = None
    sliding_window: Size | None = 512
    per_layer_config: dict[str, _LayerSizes] | None = None
    # Without `per_layer_config`, these are the sizes of the full-attention layers.
    global_head_dim: Heads = 512
    num_global_key_value_heads: Heads | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: int = 262_144
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: ExpertCount | None = None
    moe_intermediate_size: Size | None = None
    use_bidirectional_attention: Literal["vision"] | None = None

    ROPE_FIELDS: ClassVar = {"partial_rotary_factor"}
    GGUF_NAMES: ClassVar = Gemma.GGUF_NAMES | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_proj": "ffn_gate_exps ffn_gate_up_exps",
        "experts.up_proj": "ffn_up_exps ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    GGUF_KEYS: ClassVar = Gemma.GGUF_KEYS | {
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    }

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        config = super().config_from(header)
        slides, narrow = (
            header.take("attention.sliding_window_pattern"),
            header.take("attention.key_length_swa"),
        )
        for key in "attention.value_length_swa", "rope.dimension_count_swa":
            header.allow(key, narrow)
        kv_heads, widths = (
            each if isinstance(each, list) else [each] * len(slides)
            for each in (config.pop("num_key_value_heads"), config["intermediate_size"])
        )
        dims = [narrow if sliding else config["head_dim"] for sliding in slides]
        sizes = zip(dims, kv_heads, strict=True)
        # Some files hold unused K and V tensors for the layers that read another's KV cache.
        for index in range(len(slides) - config["num_kv_shared_layers"], len(slides)):
            for name in "attn_k", "attn_v", "attn_k_norm":
                header.tensors.pop(f"blk.{index}.{name}.weight", None)
        return config | {
            "layer_types": [SLIDING if sliding else FULL for sliding in slides],
            "per_layer_config": {
                str(index): {"head_dim": dim, "num_key_value_heads": heads}
                for index, (dim, heads) in enumerate(sizes)
            },
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in header.tensors,
            "enable_moe_block": bool(config.get("num_experts")),
            "vocab_size_per_layer_input": config["vocab_size"],
        }

    def spec(self) -> ModelSpec:
        if self.layer_types[-1] != FULL:
            raise NotFused("its last layer has a window, which transformers takes away")
        if not (width := self.hidden_size_per_layer_input):
            return super().spec()
        if self.vocab_size_per_layer_input != self.vocab_size:
            raise NotFused("not every token has a per-layer embedding")
        total = width * self.num_hidden_layers
        inputs = PerLayerEmbedding(
            replace(
                self.input_projection({"model.embed_tokens_per_layer": self.vocab_size}),
                inputs=total,
            ),
            self.input_projection({"model.per_layer_model_projection": total}),
            self.norm("model.per_layer_projection_norm", width),
        )
        return replace(super().spec(), per_layer=inputs)

    def layer(self, index: int, prefix: str) -> LayerSpec:
        shares_kv = index >= self.num_hidden_layers - self.num_kv_shared_layers
        mlp = self.dense(
            prefix, self.intermediate_size * (1 + (shares_kv and self.use_double_wide_mlp))
        )
        attention = self.own_attention(index, prefix, shares_kv=shares_kv)
        layer = self.normed(
            prefix, attention, self.parallel_experts(prefix, mlp) if self.enable_moe_block else mlp
        )
        if width := self.hidden_size_per_layer_input:
            per_layer = PerLayerSpec(
                self.input_projection({f"{prefix}.per_layer_input_gate": width}),
                self.output_projection(f"{prefix}.per_layer_projection", width),
                self.norm(f"{prefix}.post_per_layer_input_norm"),
            )
            layer = replace(layer, per_layer=per_layer)
        return replace(layer, scale=Vector(f"{prefix}.layer_scalar", (1,)))

    def own_attention(self, index: int, prefix: str, *, shares_kv: bool) -> AttentionSpec:
        kind = self.layer_types[index]
        attention = replace(
            self.sized_for(index).attention_of(kind, prefix), scale=1, value_norm=True
        )
        if self.use_bidirectional_attention and kind == SLIDING:
            attention = replace(attention, bidirectional=True)
        modules = attention.qkv.modules
        if shares_kv:
            owners = self.layer_types[: self.num_hidden_layers - self.num_kv_shared_layers]
            owner = max(i for i, other in enumerate(owners) if other == kind)
            attention, modules = (
                replace(attention, kv_source_layer=owner, key_norm=None),
                modules[:1],
            )
        elif self.attention_k_eq_v and kind == FULL:
            attention, modules = replace(attention, keys_are_values=True), modules[:2]
        return replace(attention, qkv=replace(attention.qkv, modules=modules))

    def sized_for(self, index: int) -> "Gemma4":
        """Returns this config with the head size and the KV head count of one layer."""
        own = _LayerSizes()
        if self.per_layer_config is not None:
            own = {int(i): sizes for i, sizes in self.per_layer_config.items()}.get(index, own)
        elif self.layer_types[index] == FULL:
            heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = _LayerSizes(self.global_head_dim, heads)
        sizes = {name: size for name, size in msgspec.structs.asdict(own).items() if size}
        return msgspec.structs.replace(self, **sizes)

    def parallel_experts(self, prefix: str, dense: MlpSpec) -> ExpertsSpec:
        """Describes the experts that run beside a layer's dense MLP, which acts as a shared one."""
        count, top_k, width = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not (count and top_k and width):
            raise NotFused("the config lacks the sizes of its experts")
        norm = Vector(f"{prefix}.router.scale", (self.hidden_size,), factor=self.hidden_size**-0.5)
        scales = Vector(f"{prefix}.router.per_expert_scale", (count,))
        return ExpertsSpec(
            self.router(f"{prefix}.router.proj", count, top_k, norm, scales=scales),
            self.experts(prefix, count, width, self.norm(f"{prefix}.pre_feedforward_layernorm_2")),
            norm=self.norm(f"{prefix}.post_feedforward_layernorm_2"),
            shared=dense,
            shared_norm=self.norm(f"{prefix}.post_feedforward_layernorm_1"),
        )

    def rope_of(self, kind: str) -> Rope:
        rope = self.rope_from(self.rope_fields(kind))
        if rope.partial_rotary_factor != 1 and rope.rope_type != "proportional":
            raise NotFused("only a proportional rope can be partial")
        return rope


class Gemma4Unified(Gemma4, kw_only=True):
    """The 12B, which has neither per-layer embeddings nor experts."""

    sliding_window: Size | None = 1024
    max_position_embeddings: Size = 262_144
    hidden_size_per_layer_input: Literal[0] = 0
    enable_moe_block: Literal[False] = False
