"""The base class of the decoder families: a Llama's config, and helpers that build layers."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import (
    AttentionSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelSpec,
    RouterSpec,
    Vector,
)
from llmbus.kernels.operations import MAX_EXPERTS, MAX_HEAD, MAX_TAPS, Activation
from llmbus.model_files.gguf.metadata import GgufMetadata
from llmbus.protocol.errors import NotFused

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
Count = Annotated[int, Meta(ge=0, le=4096)]
Layers = Annotated[int, Meta(ge=1, le=4096)]
Heads = Annotated[int, Meta(ge=1, le=MAX_HEAD)]  # a number of heads, or the size of one
ExpertCount = Annotated[int, Meta(ge=1, le=MAX_EXPERTS)]
Taps = Annotated[int, Meta(ge=2, le=MAX_TAPS)]
Positive = Annotated[float, Meta(gt=0)]
AttentionTypes = list[Literal["full_attention", "sliding_attention"]]

_MLP = "gate_proj", "up_proj", "down_proj"
# transformers acts on these only for some models, and ignores them for the others.
_SPECIAL_ROPE_FIELDS = {"partial_rotary_factor", "llama_4_scaling_beta", "long_factor"}


class Family(Struct, kw_only=True):
    """A model's config. Its fields are all that the family knows, with transformers' defaults.

    A subclass adds its own fields and implements `layer`. A config with any other field that might
    change the result is refused.
    """

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Heads
    num_key_value_heads: Heads | None = None
    head_dim: Heads | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # `rope_parameters`, before transformers 5
    partial_rotary_factor: float | None = None
    # Only one value of each of these is supported.
    hidden_act: Literal["silu"] = "silu"
    is_causal: Literal[True] = True
    rope_interleaved: Literal[False] = False

    ACTIVATION: ClassVar[Activation] = Activation.SILU
    NORM_OFFSET: ClassVar[float] = 0.0  # 1 where a norm multiplies by one plus its weight
    EMBEDDING: ClassVar[str] = "model.embed_tokens"
    FINAL_NORM: ClassVar[str] = "model.norm"
    # This says that stacks of unquantized experts are stored as [experts, inputs, outputs].
    STACKS_INPUTS_FIRST: ClassVar[bool] = False
    ROPE_FIELDS: ClassVar[set[str]] = set()  # those of _SPECIAL_ROPE_FIELDS that the family acts on
    UNUSED: ClassVar[set[str]] = set()  # fields of its published configs that nothing reads
    # A family with M-RoPE has its default sections here, and says whether they are interleaved.
    MROPE: ClassVar[tuple[tuple[int, ...], bool]] = (), False

    # This maps each module to its name in a GGUF file, both without the layer's prefix. Several
    # names with spaces between them are alternatives.
    GGUF_NAMES: ClassVar[dict[str, str]] = {
        "model.embed_tokens": "token_embd",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.gate_proj": "ffn_gate_exps ffn_gate_up_exps",
        "mlp.experts.up_proj": "ffn_up_exps ffn_gate_up_exps",
        "mlp.experts.down_proj": "ffn_down_exps",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
    # This maps the metadata keys under a GGUF file's architecture to config fields.
    GGUF_KEYS: ClassVar[dict[str, str]] = {
        "vocab_size": "vocab_size",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.causal": "is_causal",
    }
    # This says that GGUF files interleave the two halves of each head of Q and K.
    GGUF_INTERLEAVES: ClassVar[bool] = False

    @classmethod
    def config_from(cls, header: GgufMetadata) -> dict[str, Any]:
        """Rebuilds the config that a GGUF file was converted from."""
        config = header.take_all(cls.GGUF_KEYS) | {"rope_parameters": header.take_rope()}
        heads, width = config.get("num_attention_heads"), config.get("hidden_size")
        if not (isinstance(heads, int) and isinstance(width, int) and heads > 0):
            raise NotFused("it finds no head count and width")
        config.setdefault("num_key_value_heads", heads)
        head_dim = config.setdefault("head_dim", width // heads)
        header.allow("attention.value_length", head_dim)
        header.allow("rope.dimension_count", head_dim)
        # The half is added because `Rope.rotary_dim` rounds down.
        if rotary_dim := header.take("rope.dimension_count"):
            config["rope_parameters"]["partial_rotary_factor"] = (rotary_dim + 0.5) / head_dim
        for key in "expert_count", "expert_used_count":
            header.allow(key, 0)
        header.take("rope.scaling.finetuned")
        if embedding := header.tensors.get("token_embd.weight"):
            config["vocab_size"] = embedding.shape[0]
        config["tie_word_embeddings"] = "output.weight" not in header.tensors
        biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_up.bias"}
        return config | {field: True for field, name in biases.items() if name in header.tensors}

    def spec(self) -> ModelSpec:
        table = self.EMBEDDING
        head = table if self.tie_word_embeddings else "lm_head"
        return ModelSpec(
            embedding=self.input_projection({table: self.vocab_size}),
            layers=tuple(
                self.layer(index, f"model.layers.{index}")
                for index in range(self.num_hidden_layers)
            ),
            head=self.input_projection({head: self.vocab_size}, self.norm(self.FINAL_NORM)),
            epsilon=self.rms_norm_eps,
            context=self.max_position_embeddings,
        )

    def layer(self, index: int, prefix: str) -> LayerSpec:
        """Returns the spec of one layer, whose tensors' names start with `prefix`."""
        raise NotImplementedError

    def norm(self, module: str, width: int | None = None) -> Vector:
        return Vector(f"{module}.weight", (width or self.hidden_size,), self.NORM_OFFSET)

    def input_projection(
        self, modules: Mapping[str, int], norm: Vector | None = None, *, bias: bool = False
    ) -> LinearSpec:
        """Fuses modules that read the residual stream. `modules` gives each one's outputs."""
        return LinearSpec(tuple(modules.items()), self.hidden_size, bias, norm)

    def output_projection(
        self, module: str, inputs: int, gate: Activation | None = None, *, bias: bool = False
    ) -> LinearSpec:
        """Describes a module whose output is added to the residual stream."""
        return LinearSpec(((module, self.hidden_size),), inputs, bias, gate=gate)

    def attention(
        self,
        prefix: str,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norms: bool = False,
        window: int | None = None,
        gated: bool = False,
        module: str = "self_attn",
    ) -> AttentionSpec:
        """Describes a Llama's attention block. `head_norms` adds RMS norms of queries and keys."""
        module, heads = f"{prefix}.{module}", self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        dim = self.head_dim or self.hidden_size // heads
        counts = {"q": heads * (1 + gated), "k": kv_heads, "v": kv_heads}
        qkv = {f"{module}.{part}_proj": count * dim for part, count in counts.items()}
        return AttentionSpec(
            qkv=self.input_projection(qkv, self.norm(f"{prefix}.input_layernorm"), bias=qkv_bias),
            out=self.output_projection(f"{module}.o_proj", heads * dim, bias=out_bias),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            scale=dim**-0.5,
            rope=self.rope(),
            window=window,
            query_norm=self.norm(f"{module}.q_norm", dim) if head_norms else None,
            key_norm=self.norm(f"{module}.k_norm", dim) if head_norms else None,
            gated=gated,
        )

    def mlp(self, prefix: str, *, bias: bool = False) -> MlpSpec:
        norm = self.norm(f"{prefix}.post_attention_layernorm")
        return self.gated_mlp(f"{prefix}.mlp", self.intermediate_size, norm, bias=bias)

    def gated_mlp(
        self,
        prefix: str,
        width: int,
        norm: Vector,
        names: Sequence[str] = _MLP,
        *,
        bias: bool = False,
    ) -> MlpSpec:
        gate, up, down = (f"{prefix}.{name}" for name in names)
        return MlpSpec(
            self.input_projection({gate: width, up: width}, norm, bias=bias),
            self.output_projection(down, width, self.ACTIVATION, bias=bias),
        )

    def experts(
        self, prefix: str, count: int, width: int, norm: Vector, names: Sequence[str] = _MLP
    ) -> tuple[MlpSpec, ...]:
        return tuple(
            self.gated_mlp(f"{prefix}.experts.{e}", width, norm, names) for e in range(count)
        )

    def router(
        self, module: str, count: int, top_k: int, norm: Vector, **options: Any
    ) -> RouterSpec:
        if not 0 < top_k <= count:
            raise NotFused(f"the config chooses {top_k} of {count} experts")
        logits = LinearSpec(((module, count),), self.hidden_size, norm=norm, is_router=True)
        return RouterSpec(logits, top_k, **options)

    def rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters or {}
        return self.rope_from({"partial_rotary_factor": self.partial_rotary_factor} | given)

    def rope_from(self, parameters: Mapping[str, Any]) -> Rope:
        """Makes a `Rope` of a config's parameters, with the defaults that transformers fills in."""
        given = {name: value for name, value in parameters.items() if value is not None}
        given.setdefault("rope_type", given.pop("type", "default"))
        given.setdefault("rope_theta", self.rope_theta)
        given.setdefault("original_max_position_embeddings", self.max_position_embeddings)
        if given.get("partial_rotary_factor") == 1:
            del given["partial_rotary_factor"]
        # The family decides these, as in transformers. Any other reads only text, and M-RoPE is
        # plain RoPE for that.
        sections, given["mrope_interleaved"] = self.MROPE
        given["mrope_section"] = sections and given.get("mrope_section", sections)
        if given["rope_type"] == "mrope":
            given["rope_type"] = "default"
        if unknown := given.keys() & _SPECIAL_ROPE_FIELDS - self.ROPE_FIELDS:
            raise NotFused(f"it does not know the rope's {min(unknown)}")
        return msgspec.convert(given, Rope)
