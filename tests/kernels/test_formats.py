"""Packing and quantizing, against the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from llmbus.kernels.formats import FLOATS, INTEGERS, Q4_K, Q6_K, Q8_0, Matrix, pack, packed_bytes
from llmbus.kernels.quantizing import quantize
from llmbus.model_files.gguf.tensors import read_blocks
from tests.support.gguf_models import Type, blocks_of

each_integer_format = pytest.mark.parametrize("format", INTEGERS, ids=lambda each: each.name)


def weights(outputs, inputs):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)) / 20


def theirs(values, kind):
    return torch.from_numpy(gguf.dequantize(blocks_of(values.numpy(), kind), Type[kind]))


@each_integer_format
def test_a_files_blocks_are_packed_with_no_loss(format):
    source = weights(70, 768)
    raw = torch.from_numpy(np.array(blocks_of(source.numpy(), format.name)))
    panels = pack(read_blocks(format, raw, 768))
    assert len(panels) == packed_bytes(format, 70, 768)
    assert torch.equal(Matrix(format, 70, 768, panels).values(), theirs(source, format.name))


@each_integer_format
def test_a_matrix_takes_hardly_more_than_in_the_file(format):
    block, size = gguf.GGML_QUANT_SIZES[Type[format.name]]
    assert 1 <= packed_bytes(format, 64, 2048) / (64 * 2048 / block * size) < 1.03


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
