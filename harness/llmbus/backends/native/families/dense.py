"""What the dense, Llama-like families share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import AttentionSpec, LayerSpec, LinearSpec, MlpSpec, ModelSpec

Size = Annotated[int, Meta(ge=1, le=1 << 24)]


class Dense(Struct, kw_only=True):
    """The defaults are those of transformers."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # the same, before transformers 5
    # These may only say what holds anyway.
    hidden_act: Literal["silu"] = "silu"
    is_causal: Literal[True] = True
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] | None = None

    # What a GGUF file calls each module; {} is the layer.
    GGUF_NAMES: ClassVar[Mapping[str, str]] = {
        "model.embed_tokens": "token_embd",
        "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
        "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
        "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
    GGUF_INTERLEAVES: ClassVar[bool] = False  # the two halves of each head of Q and K

    def spec(self) -> ModelSpec:
        table = (("model.embed_tokens", self.vocab_size),)
        head = table if self.tie_word_embeddings else (("lm_head", self.vocab_size),)
        return ModelSpec(
            embedding=LinearSpec(table, self.hidden_size),
            layers=[self.layer(index) for index in range(self.num_hidden_layers)],
            head=LinearSpec(head, self.hidden_size, norm="model.norm"),
            epsilon=self.rms_norm_eps,
            context=self.max_position_embeddings,
        )

    def layer(self, index: int) -> LayerSpec:
        raise NotImplementedError

    def attention(
        self,
        index: int,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norms: bool = False,
        window: int | None = None,
    ) -> AttentionSpec:
        layer, heads = f"model.layers.{index}", self.num_attention_heads
        kv_heads, dim = (
            self.num_key_value_heads or heads,
            self.head_dim or self.hidden_size // heads,
        )
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        qkv = tuple((f"{layer}.self_attn.{x}_proj", count * dim) for x, count in counts.items())
        out = ((f"{layer}.self_attn.o_proj", self.hidden_size),)
        return AttentionSpec(
            qkv=LinearSpec(qkv, self.hidden_size, qkv_bias, norm=f"{layer}.input_layernorm"),
            out=LinearSpec(out, heads * dim, out_bias),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            rope=self.rope(),
            window=window,
            query_norm=f"{layer}.self_attn.q_norm" if head_norms else None,
            key_norm=f"{layer}.self_attn.k_norm" if head_norms else None,
        )

    def mlp(self, index: int, *, bias: bool = False) -> MlpSpec:
        layer, width = f"model.layers.{index}", self.intermediate_size
        gate_up = (f"{layer}.mlp.gate_proj", width), (f"{layer}.mlp.up_proj", width)
        return MlpSpec(
            LinearSpec(gate_up, self.hidden_size, bias, norm=f"{layer}.post_attention_layernorm"),
            LinearSpec(((f"{layer}.mlp.down_proj", self.hidden_size),), width, bias, gated=True),
        )

    def rope(self) -> Rope:
        given = dict(self.rope_scaling or self.rope_parameters or {})
        given.setdefault("rope_type", given.pop("type", "default"))
        given.setdefault("rope_theta", self.rope_theta)
        given.setdefault("original_max_position_embeddings", self.max_position_embeddings)
        if given.get("partial_rotary_factor") == 1:
            del given["partial_rotary_factor"]
        return msgspec.convert(given, Rope)
