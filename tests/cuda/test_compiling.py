import json
import os
import subprocess
import sys

import pytest

from llmbus.kernels.triton import attention, matmul, recurrent, rowwise
from tests.support.workers import ROOT

SHARED_MEMORY = 99 << 10  # of a block, on the smallest GPUs that have bf16


@pytest.mark.extended
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_at_start_up_and_fits(tmp_path, architecture):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", architecture]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))
    modules = attention, matmul, recurrent, rowwise
    functions = (each.fn for m in modules for each in vars(m).values() if hasattr(each, "fn"))
    kernels = {each.__name__ for each in functions if each.__annotations__["return"] is None}
    assert {name for name, _ in report["kernels"]} == kernels
    assert max(shared for _, shared in report["kernels"]) <= SHARED_MEMORY
    assert len(report["kernels"]) == report["at_start_up"], "a request would wait for the compiler"
