"""Runs this folder's tests in an environment of their own, which it builds once."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.backends.prepare import CACHE, ROOT, once, pip, run

HERE = Path(__file__).parent
REQUIREMENTS = HERE / "requirements.txt"
DIGEST = hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()[:12]
VENV = CACHE / f"clients-{sys.implementation.cache_tag}-{DIGEST}"
NPM_FILES = [HERE / "npm/package.json", HERE / "npm/package-lock.json"]
AGENTS = CACHE / f"agents-{hashlib.sha256(NPM_FILES[1].read_bytes()).hexdigest()[:12]}"
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def build(folder):
    run(sys.executable, "-m", "venv", folder)
    pip("install", "--no-deps", "--no-compile", "-r", REQUIREMENTS, python=folder / "bin/python")


def install_agents(folder):
    for file in NPM_FILES:
        shutil.copy(file, folder)
    run("npm", "ci", "--silent", "--no-audit", "--no-fund", "--ignore-scripts", cwd=folder)
    # This is Claude Code's own step, which links the program for this platform.
    run("node", "install.cjs", cwd=folder / "node_modules/@anthropic-ai/claude-code")


if __name__ == "__main__":
    once(VENV, build)
    once(AGENTS, install_agents)
    command = [VENV / "bin/python", "-m", "pytest", "--confcutdir", HERE, HERE, *sys.argv[1:]]
    variables = os.environ | NO_TELEMETRY | {"LLMBUS_PYTHON": sys.executable}
    variables["AGENTS"] = str(AGENTS / "node_modules/.bin")
    sys.exit(subprocess.call(command, cwd=ROOT, env=variables))
