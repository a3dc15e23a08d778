"""Codex CLI and Claude Code, set up by the manual's lines, read a file, run a command and edit.

Each has a home folder of its own. Where a network namespace can be made, it shares one with the
gateway, and can reach nothing else.
"""

import base64
import itertools
import os
import re
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.clients.conftest import WORKER, Site
from tests.support.servers import RedisServer

MANUAL = (Path(__file__).parents[2] / "docs/clients.md").read_text()
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)
KNOWN_TO_CODEX = "gpt-5.5"
HOLD_LOOPBACK = """
import fcntl, socket, struct, sys
SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", UP_AND_RUNNING))
print(*(name for _, name in socket.if_nameindex()), flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def isolated():
    """The words that run a command in a network namespace, or none if that cannot be made."""
    command = ["sh", "-c", 'exec unshare --map-root-user --net "$@"', "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, sys.executable, "-c", HOLD_LOOPBACK], **pipes) as holder:
        if "lo" in holder.stdout.readline().split():
            yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        else:
            warnings.warn("the agents run without a network namespace", stacklevel=1)
            yield []


@contextmanager
def coder(site, folder, template):
    python = os.environ["LLMBUS_PYTHON"]
    subprocess.run([python, "-m", "tests.clients.coder", folder, template], check=True)
    flags = "--logits-processors", "tests.clients.coder:speak", "--weight-cache", folder / "packed"
    flags += "--served-model-name", KNOWN_TO_CODEX, "--cache-memory", "256MiB"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CODER", str(folder))
        with site.worker(WORKER, folder, "default", *flags) as worker:
            yield worker.ready()


@pytest.fixture(scope="module", params=["SmolLM3", "Qwen3.5-4B"])
def served(request, isolated, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("redis"), tmp_path_factory.mktemp("coder")
    # A socket file reaches into the namespace.
    with RedisServer(folder, "--unixsocket", folder / "socket") as server:
        inside = Site(SimpleNamespace(url=f"unix://{folder}/socket"), isolated)
        with coder(Site(server), model, request.param) as worker, inside.gateway() as gateway:
            yield SimpleNamespace(address=gateway.address, log=worker.logged, model=model)


def set_up(program, address):
    """Returns the manual's lines, without the last, which starts the program."""
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", MANUAL)
    [block] = [each for each in blocks if each.endswith(f"\n{program}\n")]
    return block.removesuffix(f"{program}\n").replace("http://127.0.0.1:8000", address)


CODEX = "codex exec --skip-git-repo-check --sandbox danger-full-access"


@pytest.mark.parametrize(
    ("command", "seen"),
    [
        (CODEX, ["Success. Updated", '"goal"']),
        (f"{CODEX} --model {KNOWN_TO_CODEX}", ['called: {"name": "goals__get_goal"', '"goal"']),
        (
            "claude --allowedTools Bash,Edit --print",
            ['called: {"name": "CronList"', "No scheduled"],
        ),
    ],
    ids=["codex", "codex with deferred and custom tools", "claude"],
)
def test_an_agent_does_a_task_from_the_cache(served, isolated, tmp_path, command, seen):
    (home := tmp_path / "home").mkdir()
    (work := tmp_path / "work").mkdir()
    (work / "notes.txt").write_text("word is tangerine\n")
    (work / "picture.png").write_bytes(base64.b64decode(PIXEL))
    lines = f'{set_up(command.split()[0], served.address)}{command} "Mend the notes in $PWD"'
    variables = {"HOME": str(home), "PATH": f"{os.environ['AGENTS']}:{os.environ['PATH']}"}
    earlier = len(served.log())
    done = subprocess.run(
        [*isolated, "sh", "-ec", lines],
        cwd=work,
        env=variables,
        input="",
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert (done.returncode, done.stdout.strip()) == (0, "All done."), done.stderr
    assert (work / "notes.txt").read_text() == "word is tangerine 42006\n"
    prompt = (served.model / "prompt.txt").read_text()
    assert [text for text in [*seen, "which you cannot see"] if text not in prompt] == []
    assert "billing-header" not in prompt

    counts = re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", served.log()[earlier:])
    shares = [int(now[1]) / int(before[0]) for before, now in itertools.pairwise(counts)]
    print("prompt and cached tokens:", counts, "least share:", min(shares))
    assert len(shares) >= 5 and min(shares) >= 0.95
