"""The client and its commands, in a Python that lacks what Python on Windows lacks."""

import json
import subprocess
import sys
import urllib.request

import pytest

from tests.support.commands import LLMBUS, gateway, llmbus, running
from tests.support.pdfs import pdf, words
from tests.support.scripted import scripted
from tests.support.servers import wait_until
from tests.support.workers import thread_worker

STRIP = """
import asyncio, os, signal, socket, sys, warnings

for name in "uvloop fcntl termios tty pty readline resource pwd grp hiredis torch".split():
    sys.modules[name] = None
for module, names in {
    os: "fork killpg getuid register_at_fork pread pwrite openpty sched_getaffinity",
    signal: "SIGPIPE SIGHUP SIGKILL SIGCHLD SIGALRM SIGUSR1 SIGWINCH alarm setitimer",
    socket: "AF_UNIX SO_REUSEPORT",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
socket.socketpair = lambda pair=socket.socketpair: pair(1)  # its default is the name AF_UNIX
del asyncio.SelectorEventLoop.add_signal_handler
# There, a text file is not UTF-8 unless that is asked for.
warnings.filterwarnings("error", category=EncodingWarning, module="llmbus")
"""
PYTHON = sys.executable, "-X", "warn_default_encoding", "-c"
MAIN = "from llmbus.cli import main; sys.exit(main())"
STRIPPED = (*PYTHON, STRIP + MAIN)


@pytest.fixture(scope="module")
def bus(server):
    with thread_worker(server.url, "--max-new-tokens", 15_000, load=scripted()) as bus:
        yield bus


@pytest.mark.parametrize(
    ("arguments", "stdin", "expected"),
    [
        (["ask", "Read:"], "é", "é"),
        (["chat"], "say one\r\nsay two\r\n", "one\ntwo\n"),
        (["batch", "-"], "say row\r\n", '"text": "row"'),
        (["status"], "", "1 worker"),
        (["purge"], "", "0 cancelled"),
        (["dead", "list"], "", ""),
        (["templates"], "", "vicuna"),
        (["templates", "vicuna", "--turns", "Hi"], "", "Hi"),
    ],
)
def test_commands(bus, arguments, stdin, expected):
    done = llmbus(*arguments, bus=bus, stdin=stdin, command=STRIPPED)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


@pytest.mark.extended
def test_a_batch_on_a_folder(bus, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf(words("say one"), words("say two")))
    done = llmbus("batch", tmp_path, "--prompt", "!", bus=bus, command=STRIPPED)
    assert [json.loads(row)["text"].split()[0] for row in done.stdout.splitlines()] == [
        "one",
        "two",
    ]


def test_the_client(bus):
    code = "from llmbus import *; print(Client().ask('say a').text)"
    assert llmbus(bus=bus, command=(*PYTHON, STRIP + code)).stdout == "a\n"


def test_the_gateway(bus):
    body = json.dumps({"messages": [{"role": "user", "content": "say a"}]}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        gateway(bus=bus, command=STRIPPED) as address,
        direct.open(f"{address}/v1/chat/completions", body) as response,
    ):
        assert json.load(response)["choices"][0]["message"]["content"] == "a"


@pytest.mark.extended
@pytest.mark.parametrize("command", [LLMBUS, STRIPPED], ids=["with fcntl", "without"])
def test_one_batch_writes_an_output_at_a_time(bus, tmp_path, command):
    source, out, bystander = (tmp_path / name for name in ("in.txt", "out", "out.lock"))
    source.write_text("say a\nslow 3000\n")
    bystander.write_text("mine")
    arguments = "batch", source, "-o", out
    with running(*arguments, bus=bus, command=command, stderr=subprocess.DEVNULL) as first:
        wait_until(lambda: out.exists() and out.read_bytes())
        assert "another batch" in llmbus(*arguments, "--overwrite", bus=bus, command=command).stderr
        first.terminate()
        assert first.wait() == 130
    llmbus("purge", "--all", bus=bus)
    assert "going on after row 1" in llmbus(*arguments, bus=bus, command=command).stderr
    assert sorted(tmp_path.iterdir()) == [source, out, bystander]
    assert bystander.read_text() == "mine"


@pytest.mark.parametrize("name", ["serve", "demo"])
def test_a_worker_says_where_it_runs(name):
    code = "import llmbus.cli; sys.platform = 'win32'; " + MAIN
    done = llmbus(name, command=(*PYTHON, STRIP + code))
    assert (done.returncode, "WSL or Docker" in done.stderr) == (1, True)
