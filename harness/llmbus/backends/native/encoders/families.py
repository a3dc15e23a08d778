"""The encoder families: BERT, RoBERTa, MPNet, DistilBERT and ModernBERT.

As with decoders, a family is a config class. It lists every config field that it understands, and
makes an `EncoderSpec` of them.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct, field

from llmbus.backends.native.encoders.spec import (
    ClassifierSpec,
    DenseSpec,
    EncoderLayer,
    EncoderSpec,
    NormSpec,
)
from llmbus.backends.native.families import as_not_fused
from llmbus.backends.native.families.family import AttentionTypes, Count, Heads, Layers, Size
from llmbus.backends.native.families.fields import refuse_unknown
from llmbus.backends.native.rope import Rope
from llmbus.backends.native.spec import LinearSpec, Vector
from llmbus.kernels.operations import Activation
from llmbus.protocol.errors import NotFused

# These config fields concern training, other heads, or the library that saved the model.
_UNUSED = re.compile(
    r""".*dropout(_prob)? | pooler_.* | sbert_.* | sparse_pred.* | initializer_.* | num_labels
    | sentence_transformers | problem_type | finetuning_task | directionality | output_past
    | tie_(word_embeddings|weights_) | sinusoidal_pos_embds | decoder_bias | eos_token_ids
    | reference_compile | deterministic_flash_attn | repad_logits_with_grad""",
    re.VERBOSE,
)
_ACTIVATIONS = {"gelu": Activation.EXACT_GELU, "silu": Activation.SILU}
_ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], Activation.GELU)


class EncoderConfig(Struct, kw_only=True):
    """The config fields that all encoders share, with the defaults of transformers."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Heads
    max_position_embeddings: Size = 512
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    def spec(self) -> EncoderSpec:
        raise NotImplementedError

    def classifier(self, labels: int) -> ClassifierSpec:
        raise NotImplementedError

    def table(self, module: str, rows: int) -> Vector:
        return Vector(f"{module}.weight", (rows, self.hidden_size))

    def norm(self, module: str, *, bias: bool = True) -> NormSpec:
        weight, shift = (Vector(f"{module}.{n}", (self.hidden_size,)) for n in ("weight", "bias"))
        return NormSpec(weight, shift if bias else None)

    def dense(self, module: str, outputs: int, activation: str = "identity") -> DenseSpec:
        return DenseSpec(
            self.table(module, outputs), Vector(f"{module}.bias", (outputs,)), activation
        )


class Bert(EncoderConfig, kw_only=True):
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    type_vocab_size: Count = 2

    # These name the checkpoint's modules. ATTENTION lists the query, key, value, output and norm.
    # MLP lists up, down and norm. CLASSIFIER lists a dense layer, its activation and the output
    # layer.
    LAYERS: ClassVar[str] = "encoder.layer"
    ATTENTION: ClassVar[str] = "self.query self.key self.value output.dense output.LayerNorm"
    MLP: ClassVar[str] = "intermediate.dense output.dense output.LayerNorm"
    CLASSIFIER: ClassVar[str] = "pooler.dense tanh classifier"

    @property
    def first_position(self) -> int:
        return 0

    def spec(self) -> EncoderSpec:
        types = self.table("embeddings.token_type_embeddings", self.type_vocab_size)
        return EncoderSpec(
            words=self.table("embeddings.word_embeddings", self.vocab_size),
            positions=self.table("embeddings.position_embeddings", self.max_position_embeddings),
            first_position=self.first_position,
            token_types=types if self.type_vocab_size else None,
            embedding_norm=self.norm("embeddings.LayerNorm"),
            layers=tuple(self.layer(f"{self.LAYERS}.{i}") for i in range(self.num_hidden_layers)),
            heads=self.num_attention_heads,
            epsilon=self.layer_norm_eps,
            context=self.max_position_embeddings - self.first_position,
        )

    def layer(self, prefix: str) -> EncoderLayer:
        *qkv, out, norm = (f"{prefix}.attention.{name}" for name in self.ATTENTION.split())
        up, down, last = (f"{prefix}.{name}" for name in self.MLP.split())
        width, inner = self.hidden_size, self.intermediate_size
        activation = _ACTIVATIONS[self.hidden_act]
        return EncoderLayer(
            qkv=LinearSpec(tuple((name, width) for name in qkv), width, bias=True),
            out=LinearSpec(((out, width),), width, bias=True),
            attention_norm=self.norm(norm),
            up=LinearSpec(((up, inner),), width, bias=True),
            down=LinearSpec(((down, width),), inner, bias=True, activation=activation),
            mlp_norm=self.norm(last),
        )

    def classifier(self, labels: int) -> ClassifierSpec:
        first, activation, last = self.CLASSIFIER.split()
        layers = self.dense(first, self.hidden_size, activation), self.dense(last, labels)
        return ClassifierSpec("cls", layers)


class Roberta(Bert, kw_only=True):
    pad_token_id: Count = 1

    CLASSIFIER: ClassVar[str] = "classifier.dense tanh classifier.out_proj"

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class MPNet(Roberta, kw_only=True):
    pad_token_id: Literal[1] = 1
    type_vocab_size: Literal[0] = 0
    relative_attention_num_buckets: Literal[32] = 32

    ATTENTION: ClassVar[str] = "attn.q attn.k attn.v attn.o LayerNorm"

    def spec(self) -> EncoderSpec:
        shape = self.relative_attention_num_buckets, self.num_attention_heads
        buckets = Vector("encoder.relative_attention_bias.weight", shape)
        return replace(super().spec(), distance_buckets=buckets)


class DistilBert(Bert, kw_only=True):
    hidden_size: Size = field(name="dim")
    intermediate_size: Size = field(name="hidden_dim")
    num_hidden_layers: Layers = field(name="n_layers")
    num_attention_heads: Heads = field(name="n_heads")
    hidden_act: str = field(name="activation", default="gelu")
    type_vocab_size: Literal[0] = 0

    LAYERS: ClassVar[str] = "transformer.layer"
    ATTENTION: ClassVar[str] = "q_lin k_lin v_lin out_lin unused"
    MLP: ClassVar[str] = "ffn.lin1 ffn.lin2 output_layer_norm"
    CLASSIFIER: ClassVar[str] = "pre_classifier relu classifier"

    def spec(self) -> EncoderSpec:
        return replace(super().spec(), epsilon=1e-12)

    def layer(self, prefix: str) -> EncoderLayer:
        return replace(super().layer(prefix), attention_norm=self.norm(f"{prefix}.sa_layer_norm"))


class ModernBert(EncoderConfig, kw_only=True):
    max_position_embeddings: Size = 8192
    hidden_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128
    layer_types: AttentionTypes | None = None
    rope_parameters: dict[str, dict[str, Any]] | None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "silu"] = "gelu"
    classifier_bias: bool = False
    # Before transformers 5, these stood for `layer_types` and `rope_parameters`.
    global_attn_every_n_layers: Layers = 3
    global_rope_theta: float = 160_000.0
    local_rope_theta: float = 10_000.0
    # Its published configs have these, and nothing reads them.
    layer_norm_eps: Any = None
    position_embedding_type: Any = None

    def spec(self) -> EncoderSpec:
        return EncoderSpec(
            words=self.table("embeddings.tok_embeddings", self.vocab_size),
            embedding_norm=self.norm("embeddings.norm", bias=self.norm_bias),
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            final_norm=self.norm("final_norm", bias=self.norm_bias),
            heads=self.num_attention_heads,
            epsilon=self.norm_eps,
            context=self.max_position_embeddings,
        )

    def layer(self, index: int) -> EncoderLayer:
        prefix, width, inner = f"layers.{index}", self.hidden_size, self.intermediate_size
        slides = bool(index % self.global_attn_every_n_layers)
        if self.layer_types:
            slides = self.layer_types[index] == "sliding_attention"
        gate = _ACTIVATIONS[self.hidden_activation]
        return EncoderLayer(
            qkv=LinearSpec(((f"{prefix}.attn.Wqkv", 3 * width),), width, self.attention_bias),
            out=LinearSpec(((f"{prefix}.attn.Wo", width),), width, self.attention_bias),
            attention_norm=self.norm(f"{prefix}.attn_norm", bias=self.norm_bias) if index else None,
            up=LinearSpec(((f"{prefix}.mlp.Wi", 2 * inner),), width, self.mlp_bias),
            down=LinearSpec(((f"{prefix}.mlp.Wo", width),), inner, self.mlp_bias, gate=gate),
            mlp_norm=self.norm(f"{prefix}.mlp_norm", bias=self.norm_bias),
            rope=self.rope(slides=slides),
            reach=self.local_attention // 2 if slides else None,
        )

    def rope(self, *, slides: bool) -> Rope:
        kind = "sliding_attention" if slides else "full_attention"
        given = dict((self.rope_parameters or {}).get(kind, {}))
        theta = given.pop("rope_theta", self.local_rope_theta if slides else self.global_rope_theta)
        if given not in ({}, {"rope_type": "default"}):
            raise NotFused("its rope is scaled")
        return Rope(float(theta), self.max_position_embeddings)

    def classifier(self, labels: int) -> ClassifierSpec:
        first = self.dense("head.dense", self.hidden_size, self.classifier_activation)
        first = first if self.classifier_bias else replace(first, bias=None)
        norm = self.norm("head.norm", bias=self.norm_bias)
        return ClassifierSpec(
            self.classifier_pooling, (first, norm, self.dense("classifier", labels))
        )


FAMILIES: dict[str, type[EncoderConfig]] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def spec_of(config: Mapping[str, Any], *, classifies: bool) -> EncoderSpec:
    """Returns the spec for a config.json, or raises NotFused."""
    kind = FAMILIES[config["model_type"]]
    known = [each.encode_name for each in msgspec.structs.fields(kind)]
    refuse_unknown(config, [*known, *filter(_UNUSED.fullmatch, config)])
    with as_not_fused("the config"):
        family = msgspec.convert(config, kind)
        spec = family.spec()
        if spec.width % spec.heads:
            raise NotFused("the heads do not divide evenly")
        if not classifies:
            return spec
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        return replace(spec, classifier=family.classifier(labels))


def bare_name(key: str) -> str:
    """Returns a tensor's name without the model's prefix, and with old gamma and beta renamed."""
    key = re.sub(r"^(bert|roberta|distilbert|mpnet|model)\.", "", key)
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
