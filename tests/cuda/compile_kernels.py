"""Compiles the Triton kernels at real models' sizes, for a GPU that is not there.

`python -m tests.cuda.compile_kernels 80` prints what it compiled, as JSON. Nothing is launched.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from llmbus.kernels.formats import (
    BF16,
    F16,
    F32,
    Q4_K,
    QUANTIZED,
    FloatFormat,
    Matrix,
    packed_bytes,
)
from llmbus.kernels.interface import ForwardBatch, SequenceChunk
from llmbus.kernels.operations import (
    Activation,
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    Experts,
    Gate,
    Linear,
    Router,
    ScaledNorm,
    SelectiveScan,
)
from llmbus.kernels.triton import matmul
from llmbus.kernels.triton.batch_metadata import BatchMetadata
from llmbus.kernels.triton_kernels import TritonKernels

META = torch.device("meta")
START_UP = [[18, 19], [1, 2]]  # the lengths of the chunks that the start-up check runs
LATER = [[1], [1] * 16, [1] * 64, [17], [2048], [500, 1, 1]]


def vector(*shape):
    return torch.empty(shape, device=META)


def matrix(format, outputs, inputs):
    size = packed_bytes(format, outputs, inputs)
    return Matrix(format, outputs, inputs, torch.empty(size, dtype=torch.uint8, device=META))


def operations():
    """The type of the rows, the operation, and the widths of its inputs."""
    for format in QUANTIZED:
        yield F16, Linear([matrix(format, 6144, 4096)], norm=vector(4096)), 4096
    yield BF16, Linear([matrix(Q4_K, 1152, 6912)], gate=Activation.GELU), 2 * 6912
    for format in F32, BF16, Q4_K:
        floats = format if isinstance(format, FloatFormat) else F16
        linear = Linear([matrix(format, 2048, 768)], vector(2048), gate=Activation.SILU)
        yield floats, Experts([linear] * 16, 8), 8 * 2 * 768, 16
    yield F16, Attention(32, 8, 128, 0.1, F16), 48 * 128, 129  # Llama 3
    yield F32, Attention(9, 3, 64, 0.1, F32, window=512), 15 * 64, 65
    norms = {"query_norm": vector(256), "key_norm": vector(256)}
    yield BF16, Attention(16, 2, 256, 0.1, BF16, **norms, gated=True), 36 * 256, 65  # Qwen3.5
    yield BF16, Attention(32, 4, 512, 1, BF16, kv_inputs=1, value_norm=True), 36 * 512, 513
    yield F16, Attention(8, 2, 96, 0.1, F16, kv_inputs=0), 8 * 96
    yield F16, Convolution(vector(8192, 4)), 12352
    yield BF16, Convolution(vector(2048, 3), vector(2048), gated=True), 3 * 2048
    yield F16, DeltaRule(32, 16, 128, 128, vector(32), vector(32), vector(128), 0), 8192, 12352
    yield BF16, Attention(64, 8, 64, 0.1, BF16, window=128, sinks=vector(64)), 80 * 64, 65
    yield F16, Gate(Activation.CLAMPED_SILU, 0, 2880), 2880, 2880
    yield F16, Linear([matrix(Q4_K, 2688, 3712)], activation=Activation.SQUARED_RELU), 3712
    scan = SelectiveScan(64, 8, 128, 64, vector(64), vector(64), vector(64), vector(4096), 0)
    yield F16, scan, 6144, 10304  # Nemotron 3
    yield F32, Router(128, 6, sigmoid=True, groups=8, top_groups=2), 128
    yield F32, Router(256, 8), 256
    yield F32, Router(32, 4, sigmoid=True, bias=vector(32), scales=vector(32)), 32
    yield F32, Combine(8), 8 * 2048, 16
    yield BF16, ScaledNorm(vector(5376), 1e-6), 5376
    yield F16, Gate(Activation.SIGMOID, 0, 2048), 1, 2048


def main(architecture):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def only_compile(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        assert binary.asm["cubin"]
        compiled[binary.hash] = binary.name, binary.metadata.shared

    def perform_all(batches):
        for floats, op, *widths in operations():
            kernels = TritonKernels(META, floats.dtype)
            prepared = kernels.prepare(op, 8)
            for lengths in batches:
                metadata = BatchMetadata.of(
                    ForwardBatch([SequenceChunk(0, n, [0], [0]) for n in lengths]), META
                )
                x, other, *_ = *(vector(sum(lengths), width) for width in widths), None
                if isinstance(op, Attention | Convolution | ScaledNorm):  # as cuBLAS leaves them
                    x = x.to(floats.dtype)
                kernels.perform(metadata, prepared, x, other)
            if isinstance(op, Linear):
                matmul.look_up(prepared.parts[0], torch.empty(3, dtype=torch.long, device=META))

    properties = SimpleNamespace(multi_processor_count=108)
    with (
        patch.object(triton.JITFunction, "run", only_compile),
        patch.object(torch.cuda, "get_device_properties", lambda device: properties),
    ):
        perform_all(START_UP)
        at_start_up = len(compiled)
        perform_all(LATER)
    print(json.dumps({"kernels": [*compiled.values()], "at_start_up": at_start_up}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
