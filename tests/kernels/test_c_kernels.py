import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from llmbus.kernels.in_c import CKernels, instruction_sets
from llmbus.kernels.interface import Attention, Batch, Linear, Piece
from tests.kernels.compare import CHECKS, DTYPES, rotation
from tests.support.workers import ROOT


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", instruction_sets())
def test_agrees_with_torch(name, dtype, check):
    check(name, dtype)


def test_every_path_is_clean_under_address_sanitizer(tmp_path):
    extension = tmp_path / "_cpu.so"
    command = ["gcc", "-shared", "-fPIC", "-O1", "-fopenmp", "-fsanitize=address"]
    command += ["-Wall", "-Wextra", "-Werror", "-I", sysconfig.get_paths()["include"]]
    if "avx512bf16" not in instruction_sets():
        command += ["-include", Path(__file__).with_name("emulate_bf16.h")]
    sources = (ROOT / "harness/llmbus/kernels/c").glob("*.c")
    subprocess.run([*command, *sources, "-lm", "-o", extension], check=True)

    def library(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    environment = os.environ | {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "OMP_WAIT_POLICY": "passive",
    }
    program = [sys.executable, "-m", "tests.kernels.compare", extension]
    checked = subprocess.check_output(program, cwd=ROOT, env=environment, text=True).split()
    assert set(checked) >= set(instruction_sets())
    assert ("avx512bf16" in checked) == ("avx512" in checked)


def test_the_boundary_refuses_wrong_shapes():
    kernels = CKernels("portable", torch.float32)
    linear = kernels.prepare_linear(Linear(torch.ones(4, 8)))
    with pytest.raises(ValueError, match="x must be 32 aligned bytes"):
        kernels.linear(linear, torch.ones(1, 7))
    with pytest.raises(ValueError, match="lacks that instruction set"):
        CKernels("mmx", torch.float32).linear(linear, torch.ones(1, 8))

    attention = kernels.prepare_attention(Attention(1, 1, 4, 1.0), pages=2)
    for piece, problem in [(Piece(0, 1, [2]), "page out"), (Piece(16, 17, [0]), "beyond its page")]:
        batch = Batch([piece])
        with pytest.raises(ValueError, match=problem):
            kernels.attend(attention, batch, rotation(batch, 4), torch.ones(1, 12))
    batch = Batch([Piece(0, 1, [0])])
    with pytest.raises(ValueError, match="do not fit together"):
        layer = linear, attention, linear, linear, linear
        kernels.decode([layer], [], batch, rotation(batch, 4), torch.ones(1, 8))
