"""Earlier releases, to run beside this one.

Each file in tests/releases is a release's own Python source, and never changes:

    git archive RELEASE harness templates plugins tests/support/scripted.py \
        ':!harness/llmbus/kernels/c' | xz -9e > tests/releases/RELEASE.tar.xz
"""

import os
import shutil
import subprocess
import sys

from tests.support.workers import ROOT

NAMES = sorted(path.name.split(".")[0] for path in (ROOT / "tests/releases").glob("*.tar.xz"))
LATEST = "1d43226"
assert LATEST in NAMES


class Release:
    def __init__(self, name, folder):
        subprocess.run(
            ["tar", "xf", ROOT / f"tests/releases/{name}.tar.xz"], cwd=folder, check=True
        )
        shutil.move(folder / "tests/support/scripted.py", folder)
        path = os.pathsep.join(str(folder / part) for part in ("harness", "templates", "plugins"))
        variables = {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}  # it is compiled only once
        self._where = {"cwd": folder, "env": os.environ | variables}
        self.worker = self._where | {"command": (sys.executable, "scripted.py")}  # for `spawn`
        assert self.run("import llmbus; print(llmbus.__file__)").startswith(str(folder))

    def run(self, program, *arguments):
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.check_output(command, text=True, **self._where)
