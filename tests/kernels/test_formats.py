"""Packing and quantizing, against the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from llmbus.kernels.formats import (
    FLOATS,
    FP8,
    INT4_G32,
    INT4_G128,
    INT8_G128,
    INTEGERS,
    Q4_K,
    Q6_K,
    Q8_0,
    Matrix,
    Quantized,
    pack,
    packed_bytes,
)
from llmbus.kernels.quantizing import quantize
from llmbus.model_files.gguf.file import GgufTensor
from llmbus.model_files.gguf.tensors import FORMAT_OF_TYPE, WIDENED_TYPES, read_blocks, read_rows
from tests.support.gguf_models import Type, blocks_of

each_exact_type = pytest.mark.parametrize(
    "format", [each for each in INTEGERS if each.name in FORMAT_OF_TYPE], ids=lambda each: each.name
)


def weights(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)) / 20


def theirs(values, kind):
    return torch.from_numpy(gguf.dequantize(blocks_of(values.numpy(), kind), Type[kind]))


@each_exact_type
def test_a_files_blocks_are_packed_with_no_loss(format):
    source = weights(70, 768)
    raw = torch.from_numpy(np.array(blocks_of(source.numpy(), format.name)))
    panels = pack(read_blocks(format, raw, 768))
    assert len(panels) == packed_bytes(format, 70, 768)
    assert torch.equal(Matrix(format, 70, 768, panels).values(), theirs(source, format.name))


@each_exact_type
def test_a_matrix_takes_hardly_more_than_in_the_file(format):
    block, size = gguf.GGML_QUANT_SIZES[Type[format.name]]
    assert 1 <= packed_bytes(format, 64, 2048) / (64 * 2048 / block * size) < 1.04


def test_every_type_that_the_gguf_package_dequantizes_is_read():
    known = {kind.name for kind in gguf.quants._type_traits}
    assert FORMAT_OF_TYPE.keys() == known | {"F32", "F16"}


@pytest.mark.parametrize("kind", WIDENED_TYPES)
def test_a_rare_type_is_widened_to_within_a_step_of_8_bits(tmp_path, kind):
    source = weights(40, 512)
    raw = blocks_of(source.numpy(), kind)
    raw.tofile(path := tmp_path / "blocks")
    found = read_rows(GgufTensor(kind, (40, 512), path, 0, raw.size), slice(3, 40)).values()
    expected = theirs(source, kind)[3:]
    peaks = expected.unflatten(1, (-1, 32)).abs().amax(-1).repeat_interleave(32, dim=1)
    assert expected.any() and ((found - expected).abs() <= peaks / 127).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", [INT4_G32, INT4_G128, INT8_G128], ids=lambda each: each.name)
def test_scales_and_zero_points_are_packed_with_no_loss(format, dtype):
    torch.manual_seed(0)
    codes = torch.randint(1 << format.bits, (37, 300), dtype=torch.uint8)
    spans = -(-300 // format.span)
    scales, zeros = (weights(37, spans) ** 3).to(dtype), torch.randint(256, (37, spans))
    wide = [each.double().repeat_interleave(format.span, 1)[:, :300] for each in (scales, zeros)]
    matrix = Matrix(format, 37, 300, pack(Quantized.scaled(format, codes, scales, zeros)))
    assert torch.equal(matrix.values().double(), wide[0] * (codes - wide[1]))


def test_every_8_bit_float_is_packed_with_no_loss_and_nan_is_noticed():
    codes, scales = torch.arange(256, dtype=torch.uint8)[None], torch.tensor([[0.3, 1e-5]])
    assert not Quantized.scaled(FP8, codes, scales).is_finite()
    codes[:, [127, 255]] = 0
    held = Quantized.scaled(FP8, codes, scales)
    expected = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128, 1)
    assert held.is_finite() and torch.equal(Matrix(FP8, 1, 256, pack(held)).values(), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_come_back_as_they_were(dtype):
    source = weights(37, 21).to(dtype)
    assert torch.equal(Matrix.of(source).values(), source)
    assert torch.equal(Matrix.of(source).values(slice(16, 35)), source[16:35])


@pytest.mark.parametrize(("format", "kind", "share"), [(Q8_0, "Q8_0", 0.95), (Q4_K, "Q4_0", 0.85)])
def test_the_search_loses_less_than_plain_rounding(format, kind, share):
    source = weights(64, 960)
    ours = quantize(source, format).values()
    assert (ours - source).norm() < share * (theirs(source, kind) - source).norm()


@pytest.mark.parametrize("format", [Q8_0, Q6_K, Q4_K], ids=lambda each: each.name)
def test_odd_rows_survive(format):
    source = weights(7, 300)
    source[0], source[1], source[2, 5] = 0, -0.25, 900
    source[3] += 10  # all on one side of zero
    source[4] *= 1e-3
    source[5] *= 1e4
    error = (quantize(source, format).values()[:, :300] - source).abs().amax(1)
    assert (error <= 2.5 / 2**format.bits * source.abs().amax(1)).all()


def test_important_inputs_are_rounded_more_carefully():
    source, importance = weights(64, 256), torch.ones(256)
    importance[::32] = 100
    plain, weighted = (quantize(source, Q4_K, each).values() for each in (None, importance))
    assert (weighted - source)[:, ::32].norm() < 0.7 * (plain - source)[:, ::32].norm()
