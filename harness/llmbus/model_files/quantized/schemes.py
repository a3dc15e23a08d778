"""Reads a quantization's settings, and refuses by name the variants that no format holds.

The settings only list the groupings that may occur. Which modules are quantized, and in which
grouping, is read from the tensors themselves, since each library names its exceptions differently.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from llmbus.model_files.quantized.groupings import ALL, Grouping
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

T = TypeVar("T")
Size = Annotated[int, Meta(ge=1, le=1 << 24)]
GroupSize = Annotated[int, Meta(ge=-1, le=1 << 24)]  # -1 is a whole row.
Method = Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "mxfp4"]

_FP8_BY_TENSOR_OR_ROW = Grouping(8, ALL, floats=True), Grouping(8, floats=True)
_MODELOPT_FP8 = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"
_UNPACKED = "float-quantized", "int-quantized", "naive-quantized"


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint lays its quantized tensors out, and the groupings that they may have."""

    method: Method
    groupings: frozenset[Grouping] = frozenset()


def scheme_of(stated: Any) -> Scheme:
    """Returns the scheme for what `stated_quantization` found, or raises NotFused."""
    method = str(_parse(stated, _Any).quant_method or "a method that its config does not name")
    if (read := _READERS.get(method.lower())) is None:
        raise NotFused(f"the weights were quantized by {shorten(method)}")
    return read(stated)


class _Any(Struct):
    quant_method: str | None = None


class _Fp8(Struct):
    fmt: str | None = None
    weight_block_size: tuple[Size, Size] | None = None


def _fp8(stated: Any) -> Scheme:
    config = _parse(stated, _Fp8)
    if (config.fmt or "e4m3").lower() not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise _lacking(f"FP8 in {str(config.fmt).upper()}")
    return _fp8_in(config.weight_block_size or (1, ALL))


def _fp8_in(block: tuple[int, int]) -> Scheme:
    blocks = _checked(Grouping(8, *block, floats=True), centred=True)
    return Scheme("fp8", frozenset([*_FP8_BY_TENSOR_OR_ROW, blocks]))


class _ModelOpt(Struct):
    quant_algo: str | None = None
    quantized_layers: "dict[str, _ModelOpt] | None" = None
    quantization: "_ModelOpt | None" = None  # hf_quant_config.json has the others in here.


def _modelopt(stated: Any) -> Scheme:
    config = _parse(stated, _ModelOpt)
    config = config.quantization or config
    is_mixed = config.quant_algo == "MIXED_PRECISION"
    for each in (config.quantized_layers or {}).values() if is_mixed else [config]:
        if each.quant_algo and each.quant_algo.upper() not in _MODELOPT_FP8:
            raise _lacking(f"ModelOpt's {each.quant_algo}")
    return _fp8_in((128, 128))


class _Awq(Struct):
    bits: int = 4
    group_size: GroupSize = 128
    version: str | None = None
    format: str | None = None  # the newer name of `version`
    backend: str | None = None


def _awq(stated: Any) -> Scheme:
    config = _parse(stated, _Awq)
    for layout in config.version, config.format, "llm-awq" * (config.backend == "llm-awq"):
        if layout and layout.lower() != "gemm":
            raise _lacking(f"AWQ's {layout} layout")
    if config.bits != 4:
        raise _lacking(f"AWQ in {config.bits} bits")
    return Scheme("awq", frozenset([_in_rows(4, config.group_size)]))


class _GptqException(Struct):
    bits: int | None = None
    group_size: GroupSize | None = None
    desc_act: bool | None = None


class _Gptq(Struct):
    bits: int = 4
    group_size: GroupSize = 128
    desc_act: bool | None = None
    static_groups: bool | None = None
    checkpoint_format: str | None = None
    format: str | None = None  # the newer name of `checkpoint_format`
    is_marlin_format: bool | None = None
    pack_dtype: str | None = None
    dynamic: dict[str, _GptqException | bool | None] | None = None  # by patterns of modules' names
    rotation: Any = None
    adapter: Any = None


def _gptq(stated: Any) -> Scheme:
    config = _parse(stated, _Gptq)
    named = config.checkpoint_format or config.format or "gptq"
    layout = "marlin" if config.is_marlin_format else named.lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _lacking(f"GPTQ's {layout} layout")
    if config.format and config.format.lower() != layout:
        raise NotFused("the config names two layouts of GPTQ, whose zero points differ")
    if config.pack_dtype not in (None, "int32", "torch.int32"):
        raise _lacking(f"GPTQ packed in {config.pack_dtype}")
    if config.rotation or config.adapter:
        raise _lacking(f"GPTQ with {'a rotation' if config.rotation else 'an adapter of its own'}")
    groupings = set()
    for own in _GptqException(), *(config.dynamic or {}).values():
        if isinstance(own, _GptqException):
            grouping = _in_rows(own.bits or config.bits, own.group_size or config.group_size)
            reorders = config.desc_act if own.desc_act is None else own.desc_act
            # With static groups or whole rows, the order only decided how the weights were rounded.
            if reorders and not config.static_groups and grouping.inputs != ALL:
                raise _lacking("GPTQ with act-order (desc_act)")
            groupings.add(grouping)
    return Scheme("gptq" if layout == "gptq" else "gptq_v2", frozenset(groupings))


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _ConfigGroup(Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: str = "dense"


class _CompressedTensors(Struct):
    format: str | None = None
    config_groups: dict[str, _ConfigGroup] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: Any = None


def _compressed_tensors(stated: Any) -> Scheme:
    config = _parse(stated, _CompressedTensors)
    if config.sparsity_config and config.sparsity_config.format != "dense":
        raise _lacking(f"compressed-tensors' {config.sparsity_config.format}")
    if config.transform_config:
        raise _lacking("compressed-tensors' transforms")
    return Scheme("compressed-tensors", frozenset(_groupings_of(config)))


def _groupings_of(config: _CompressedTensors) -> Iterator[Grouping]:
    for group in (config.config_groups or {}).values():
        if (weights := group.weights) is None:  # Only its activations are quantized.
            continue
        layout, floats = group.format or config.format, weights.type == "float"
        if layout not in ("pack-quantized", *_UNPACKED):
            raise _lacking(f"compressed-tensors' {layout} layout")
        if floats and (weights.num_bits != 8 or not weights.symmetric):
            raise _lacking(f"{'asymmetric ' * (not weights.symmetric)}FP{weights.num_bits}")
        if weights.actorder in (True, "group", "dynamic"):
            raise _lacking("compressed-tensors with act-order by group")
        blocks = {
            "tensor": (ALL, ALL),
            "channel": (1, ALL),
            "group": (1, _row_part(weights.group_size)),
            "block": weights.block_structure,
        }
        implied = "group" if weights.group_size else "tensor"
        if (block := blocks.get(weights.strategy or implied)) is None:
            raise _lacking(f"compressed-tensors' {weights.strategy} strategy")
        bits = 8 if layout in _UNPACKED else weights.num_bits  # Unpacked, any code takes a byte.
        yield _checked(Grouping(bits, *block, floats=floats), centred=weights.symmetric)


_READERS: dict[str, Callable[[Any], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme("mxfp4"),
}


def _in_rows(bits: int, group_size: int) -> Grouping:
    return _checked(Grouping(bits, 1, _row_part(group_size)), centred=False)


def _row_part(group_size: int | None) -> int:
    return group_size if group_size and group_size > 0 else ALL


def _checked(grouping: Grouping, *, centred: bool) -> Grouping:
    """Raises NotFused unless some format holds the grouping. Only tensors show the scales' type."""
    grouping.format(centred=centred)
    return grouping


def _parse(stated: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(stated, shape)
    except msgspec.ValidationError as error:
        problem = shorten(str(error), 200)
        raise NotFused(f"it cannot follow the quantization's config: {problem}") from None


def _lacking(variant: str) -> NotFused:
    return NotFused(f"it lacks {shorten(variant, 100)}")
