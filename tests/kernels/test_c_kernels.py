import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from llmbus.kernels import c_kernels, paged_attention
from llmbus.kernels.c_kernels import CKernels, instruction_sets
from llmbus.kernels.formats import F32, Q4_0, Q4_K, Matrix
from llmbus.kernels.interface import ForwardBatch, Instruction, LoraUpdate, SequenceChunk
from llmbus.kernels.operations import Attention, Convolution, EncoderAttention, Experts, Linear
from tests.kernels.compare import (
    CHECKS,
    GIVEN,
    OPERATIONS,
    WIDE,
    check_bidirectional,
    perform,
    random_linear,
)
from tests.kernels.remote import Remote
from tests.support.workers import ROOT

HERE = Path(__file__).parent
C_FOLDER = ROOT / "harness/llmbus/kernels/c"
BEST, *OTHERS = instruction_sets()
EXTENDED = pytest.mark.extended
# Each x86 path, and the one that a CPU must have for it to be run or emulated.
X86 = {"avx2": "avx2", "avxvnni": "avx2"}
X86 |= dict.fromkeys(["avx512", "avx512vnni", "avx512bf16"], "avx512")


@pytest.mark.parametrize(
    ("check", "format"), CHECKS, ids=[f"{check.__name__}-{f.name}" for check, f in CHECKS]
)
@pytest.mark.parametrize("name", [BEST, *(pytest.param(n, marks=EXTENDED) for n in OTHERS)])
def test_agrees_with_torch(name, check, format):
    check(name, format)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_number_of_threads_changes_no_bit(threads):
    kernels, x = CKernels(BEST), torch.randn(70, 300)
    linears = [kernels.prepare(random_linear(500, 300, format)) for format in (F32, Q4_K)]
    expected, before = [kernels.linear(linear, x) for linear in linears], torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for linear, wanted in 20 * list(zip(linears, expected, strict=True)):
            assert torch.equal(kernels.linear(linear, x), wanted)
    finally:
        torch.set_num_threads(before)


def build_sanitized(compiler, sources, target, *flags):
    flags = ["-O1", "-fopenmp", "-fsanitize=address", "-Wall", "-Wextra", "-Werror", *flags]

    def compile_one(source):
        built = target.with_name(f"{source.stem}.o")
        subprocess.run([compiler, *flags, "-c", source, "-o", built], check=True)
        return built

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    subprocess.run([compiler, *flags, *objects, "-lm", "-o", target], check=True)


@pytest.mark.extended
def test_every_path_is_clean_under_address_sanitizer(tmp_path):
    extension, real = tmp_path / "_cpu.so", set(instruction_sets())
    flags = ["-shared", "-fPIC", "-I", sysconfig.get_paths()["include"]]
    flags += ["-include", HERE / "emulate.h", *(f"-DEMULATE_{name}" for name in X86.keys() - real)]
    build_sanitized("gcc", C_FOLDER.glob("*.c"), extension, *flags)

    def library(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    environment = os.environ | {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "OMP_WAIT_POLICY": "passive",
    }
    program = [sys.executable, "-m", "tests.kernels.compare", extension]
    checked = set(subprocess.check_output(program, cwd=ROOT, env=environment, text=True).split())
    assert checked == real | {name for name, needed in X86.items() if needed in real}
    for what, names in ("emulated", checked - real), ("not tested", X86.keys() - checked):
        if names:
            warnings.warn(f"kernels {what} on this CPU: {', '.join(sorted(names))}", stacklevel=1)


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    compiler = "aarch64-linux-gnu-gcc"
    for tool in compiler, "qemu-aarch64":
        assert shutil.which(tool), f"{tool} is missing; `make test-extended` installs it on Debian"
    program = tmp_path_factory.mktemp("arm") / "remote"
    sources = [HERE / "remote.c", *(c for c in C_FOLDER.glob("*.c") if c.name != "module.c")]
    build_sanitized(compiler, sources, program, "-I", C_FOLDER)
    return program


@pytest.mark.extended
@pytest.mark.parametrize(
    ("cpu", "paths"), [("neoverse-n1", ("dotprod", "portable")), ("cortex-a53", ("portable",))]
)
def test_arm_under_qemu_and_address_sanitizer(arm_program, monkeypatch, cpu, paths):
    libraries = [] if platform.machine() == "aarch64" else ["-L", "/usr/aarch64-linux-gnu"]
    command = ["qemu-aarch64", "-cpu", cpu, *libraries, arm_program]
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        monkeypatch.setattr(c_kernels, "_cpu", remote := Remote(process))
        monkeypatch.setattr(c_kernels, "instruction_sets", remote.instruction_sets)
        assert remote.instruction_sets() == paths
        for check, format in OPERATIONS:
            check(paths[0], format)
    assert process.returncode == 0


def test_the_boundary_refuses_wrong_shapes():
    kernels = CKernels("portable")
    matrix = Matrix.of(torch.ones(4, 8))
    linear = kernels.prepare(Linear([matrix]))
    with pytest.raises(ValueError, match="rows must be 32 aligned bytes"):
        kernels.linear(linear, torch.ones(1, 7))
    with pytest.raises(ValueError, match="lacks that instruction set"):
        c_kernels._cpu.run(len(instruction_sets()))
    with pytest.raises(ValueError, match="id out of range"):
        kernels.weight_rows(linear, [4])
    with pytest.raises(ValueError, match="panels must be 576 aligned bytes"):
        kernels.prepare(Linear([Matrix(Q4_0, 4, 8, matrix.panels)]))
    with pytest.raises(ValueError, match="part count out of range"):
        kernels.prepare(Linear(7 * [matrix]))
    with pytest.raises(ValueError, match="experts must be of one shape"):
        kernels.prepare(Experts([Linear([matrix]), Linear(2 * [matrix])], 1))

    attention = kernels.prepare(Attention(1, 1, 4, 1.0, F32), capacity=2)
    windowed = kernels.prepare(Attention(1, 1, 4, 1.0, F32, window=3), capacity=1)
    convolution = kernels.prepare(Convolution(torch.ones(4, 3)), capacity=2)
    full = kernels.prepare(EncoderAttention(1, 4, 1.0))
    for op, chunk, problem in [
        (full, SequenceChunk(1, 2), "not whole"),
        (attention, SequenceChunk(0, 1, [2]), "page out of range"),
        (attention, SequenceChunk(16, 17, [0]), "beyond its page"),
        (windowed, SequenceChunk(0, 1, [0], [1]), "page out of range"),
        (convolution, SequenceChunk(1, 2, state=2), "slot out of range"),
        (convolution, SequenceChunk(0, 1, saves=[(1, 2)]), "slot out of range"),
        (linear, SequenceChunk(0, 1), "do not fit together"),
    ]:
        with pytest.raises(ValueError, match=problem):
            perform(kernels, op, 4, torch.ones(1, 12), batch=ForwardBatch([chunk]))
    batch = ForwardBatch([SequenceChunk(0, 2, [0])])
    for last_seen in [1, 2], [1, 0], [0, 0]:
        batch.last_seen = np.array(last_seen, np.int32)
        with pytest.raises(ValueError, match="sees beyond its chunk, or less than"):
            perform(kernels, attention, 4, torch.ones(2, 12), batch=batch)
    biased = kernels.prepare(EncoderAttention(1, 4, 1.0, bias=torch.ones(1, 3)))
    with pytest.raises(ValueError, match="too long"):
        perform(kernels, biased, 4, torch.ones(3, 12), batch=ForwardBatch([SequenceChunk(0, 3)]))
    with pytest.raises(ValueError, match="do not fit together"):  # nothing has written its input
        kernels.link([Instruction(linear, WIDE, GIVEN)], [4])
    program = kernels.link([Instruction(linear, GIVEN + 1, GIVEN)], [4, 8])
    for rows, problem in (2, "update out of range"), (1, "do not fit its step"):
        given = [torch.ones(1, 4), torch.ones(1, 8)]
        with pytest.raises(ValueError, match=problem):
            kernels.run(program, ForwardBatch([]), given, [LoraUpdate(0, 0, rows, linear, linear)])


def test_torch_sees_to_the_end_of_a_run_from_an_earlier_slice_of_queries(monkeypatch):
    monkeypatch.setattr(paged_attention, "WORKING_BYTES", 4000)
    check_bidirectional(BEST, F32)
