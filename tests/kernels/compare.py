"""Runs the C kernels and the torch ones on odd shapes, and compares.

As a program, it does so for an extension built elsewhere: `python -m tests.kernels.compare FILE`.
"""

import importlib.util
import random
import sys

import torch

from llmbus.kernels.in_torch import TorchKernels
from llmbus.kernels.interface import Attention, Batch, Linear, Piece, Projection

DTYPES = [torch.float32, torch.bfloat16]


def both(name, dtype):
    from llmbus.kernels.in_c import CKernels

    torch.manual_seed(0)
    return CKernels(name, dtype), TorchKernels(torch.float32)


def assert_close(actual, expected, *, rounded):
    """`rounded` says that activations, keys or values went through bf16."""
    limit = (0.03 if rounded else 2e-5) * float(expected.abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=limit)


def random_linear(outputs, inputs, dtype, *, bias=False, norm=False, gated=False):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias, norm = torch.randn(outputs) if bias else None, torch.randn(inputs) if norm else None
    return Linear(weight, bias, norm, 1e-5, gated)


def rotation(batch, head_dim):
    angles = torch.from_numpy(batch.positions)[:, None] * 0.7 ** torch.arange(head_dim // 2)
    return angles.cos(), angles.sin()


def check_linear(name, dtype):
    ours, spec = both(name, dtype)
    shapes = [(1, 1, 1), (2, 17, 15), (13, 33, 47), (5, 64, 128), (61, 7, 2501)]
    for rows, outputs, inputs in shapes + [(rows, 50, 21) for rows in range(3, 13)]:
        for options in ({}, {"bias": True, "norm": True}, {"gated": True}):
            linear = random_linear(outputs, inputs, dtype, **options)
            x = 3 * torch.randn(rows, inputs * (1 + linear.gated))
            packed = ours.prepare_linear(linear)
            actual = ours.linear(packed, x)
            rounded = name == "avx512bf16" and dtype == torch.bfloat16
            assert_close(actual, spec.linear(spec.prepare_linear(linear), x), rounded=rounded)
            assert torch.equal(actual[-1:], ours.linear(packed, x[-1:])), "batching changed a bit"
            ids = [outputs - 1, 0]
            assert torch.equal(ours.weight_rows(packed, ids), linear.weight[ids].float())


def steps(pages):
    """Three sequences on shuffled pages: prompts in uneven chunks, and single tokens."""
    order = random.Random(0).sample(range(pages), pages)
    tables = order[:6], order[6:9], order[9:]
    ends = [0, 0, 0]
    for lengths in [(37, 1, 16), (1, 15, 0), (45, 1, 1), (1, 1, 1), (0, 19, 3)]:
        pieces = [Piece(e, e + n, t) for e, n, t in zip(ends, lengths, tables, strict=True) if n]
        ends = [end + length for end, length in zip(ends, lengths, strict=True)]
        yield Batch(pieces)


def check_attention(name, dtype):
    ours, spec = both(name, dtype)
    for heads, kv_heads, dim in [(1, 1, 2), (9, 3, 64), (7, 1, 22), (4, 4, 40), (13, 1, 16)]:
        norms = (torch.randn(dim), torch.randn(dim)) if dim == 22 else ()
        shape = Attention(heads, kv_heads, dim, dim**-0.5, *norms)
        our_op, spec_op = ours.prepare_attention(shape, 11), spec.prepare_attention(shape, 11)
        # An earlier owner of the pages left NaN in every slot.
        everything = Batch([Piece(0, 11 * 16, range(11))])
        poison = torch.full((11 * 16, (heads + 2 * kv_heads) * dim), torch.nan)
        ours.attend(our_op, everything, rotation(everything, dim), poison.clone())
        spec.attend(spec_op, everything, rotation(everything, dim), poison)
        for batch in steps(11):
            qkv = torch.randn(len(batch.positions), (heads + 2 * kv_heads) * dim)
            expected = spec.attend(spec_op, batch, rotation(batch, dim), qkv.clone())
            actual = ours.attend(our_op, batch, rotation(batch, dim), qkv)
            assert_close(actual, expected, rounded=dtype == torch.bfloat16)


def check_decoder(name, dtype):
    kernels = both(name, dtype)
    shape = Attention(3, 1, 10, 0.3)
    parts = [
        random_linear(50, 27, dtype, bias=True, norm=True),
        random_linear(27, 30, dtype),
        random_linear(70, 27, dtype, norm=True),
        random_linear(27, 35, dtype, gated=True),
    ]
    low_rank = random_linear(3, 35, dtype, gated=True), random_linear(27, 3, dtype)
    results = []
    for each in kernels:
        qkv, out, gate_up, down = map(each.prepare_linear, parts)
        layers = [(qkv, each.prepare_attention(shape, 11), out, gate_up, down) for _ in range(2)]
        updates = [(1, Projection.DOWN, 1, 2, *map(each.prepare_linear, low_rank))]
        torch.manual_seed(1)
        hidden = [(batch, torch.randn(len(batch.positions), 27)) for batch in steps(11)]
        results.append([each.decode(layers, updates, b, rotation(b, 10), x) for b, x in hidden])
    assert_close(*map(torch.cat, results), rounded=dtype == torch.bfloat16)


CHECKS = [check_linear, check_attention, check_decoder]

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("llmbus.kernels._cpu", sys.argv[1])
    extension = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    torch.set_num_threads(2)
    for name in extension.instruction_sets():
        for dtype in DTYPES:
            for check in CHECKS:
                check(name, dtype)
        print(name)
