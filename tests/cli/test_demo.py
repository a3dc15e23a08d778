import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from llmbus import BusError, Client
from llmbus.cli.demo import QUESTION
from tests.support.commands import at_terminal, llmbus, on_scripted_workers, running
from tests.support.scripted import counted
from tests.support.servers import all_gone, wait_until

SCRIPTED_DEMO = on_scripted_workers("demo")


def test_without_a_terminal_it_asks_one_question():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(command=SCRIPTED_DEMO, text=True, **pipes) as process:
        while "loading" not in (line := process.stderr.readline()):
            assert line
        children = psutil.Process(process.pid).children()
        assert process.stdout.read() == f"> {QUESTION}\n{QUESTION}\n"  # the scripted model echoes
        assert process.wait() == 0
    assert all_gone(children)


@pytest.mark.parametrize(
    "ending",
    [
        "Ctrl-D",
        "SIGKILL",
        *(
            pytest.param(each, marks=pytest.mark.extended)
            for each in ("worker dies", "SIGTERM", "SIGHUP")
        ),
    ],
)
def test_it_leaves_no_process(ending):
    with at_terminal(command=SCRIPTED_DEMO) as terminal:
        terminal.expect("loading")
        terminal.expect("\n> ")
        children = psutil.Process(terminal.process.pid).children(recursive=True)
        [redis] = [child for child in children if "server" in child.cmdline()[0]]
        folder = Path(redis.cwd())
        assert {link.laddr.ip for link in redis.net_connections()} == {"127.0.0.1"}
        terminal.type("slow 500\n")
        terminal.expect("0 1 2")
        terminal.type("\x03")  # which must reach neither Redis nor the worker
        terminal.expect("\n> ")
        terminal.type("count 4\n")
        terminal.expect("0 1 2 3")
        terminal.expect("\n> ")
        if ending == "Ctrl-D":
            terminal.type("\x04")
            assert terminal.process.wait() == 0
        elif ending == "worker dies":
            terminal.type("raise\n")
            assert "the model broke" in terminal.expect("the worker has stopped")
            assert terminal.process.wait() == 1
        else:
            terminal.process.send_signal(signal.Signals[ending])
        assert all_gone(children)
        wait_until(lambda: not folder.exists())


def answers(client):
    try:
        return client.status()
    except BusError:
        return None


@pytest.mark.extended
def test_its_redis_loses_nothing_in_a_kill():
    with at_terminal(command=SCRIPTED_DEMO) as terminal:
        url = re.search(r"LLMBUS_REDIS_URL=(\S+)", terminal.expect("\n> "))[1]
        children = psutil.Process(terminal.process.pid).children()
        [redis] = [child for child in children if "server" in child.cmdline()[0]]
        with Client(url) as client:
            name = client.submit("slow 50")
            redis.kill()
            wait_until(lambda: not redis.is_running())
            wait_until(lambda: answers(client))
            assert client.result(name).text == counted(50)


def test_ctrl_c_while_it_starts():
    with at_terminal("demo") as terminal:
        demo = psutil.Process(terminal.process.pid)
        wait_until(lambda: len(demo.children()) == 3)
        children = demo.children()
        terminal.type("\x03")
        assert terminal.process.wait() == 130
        assert all_gone(children)


@pytest.mark.extended
def test_a_worker_that_cannot_start_says_why():
    done = llmbus("demo", "--prompt-template", "vicunna")
    assert done.returncode == 1
    assert "did you mean vicuna" in done.stderr.splitlines()[-1]


def test_without_redis_it_says_what_to_install(tmp_path):
    done = llmbus("demo", PATH=str(tmp_path))
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert "install the package redis-server" in line
