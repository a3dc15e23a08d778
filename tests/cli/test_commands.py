import json
import signal
import subprocess

import pytest

from tests.support.commands import at_terminal, running
from tests.support.commands import llmbus_here as llmbus
from tests.support.scripted import counted, scripted
from tests.support.servers import free_port, wait_until
from tests.support.workers import ROOT, thread_worker

COMMANDS = ["demo", "chat", "ask", "batch", "gateway", "status", "purge", "dead", "templates"]


def turns_so_far(prompt):
    return f"turn {prompt.count('<|im_start|>user')}"


@pytest.fixture(scope="module")
def bus(server):
    with thread_worker(server.url, "--max-new-tokens", 15_000, load=scripted()) as bus:
        yield bus


def test_help_and_version():
    assert all(f"\n  {command} " in llmbus("--help").stdout for command in COMMANDS)
    assert llmbus("--version").stdout.startswith("llmbus 0.")
    assert (llmbus().returncode, llmbus("nonsense").returncode) == (2, 2)


@pytest.mark.parametrize("command", [*COMMANDS, "up"])
def test_the_manual_has_every_flag(command):
    text = llmbus(command, "--help").stdout
    manual = (ROOT / "docs/commands.md").read_text()
    flags = {line.split()[0] for line in text.splitlines() if line.startswith("  --")}
    assert "examples:" in text
    assert {flag for flag in flags if flag not in manual} == set()


def test_ask_joins_arguments_and_pipe(bus):
    assert llmbus("ask", "say", "héllo", bus=bus).stdout == "héllo\n"
    piped = "line 1\r\nline é\r\n".encode("utf-16")
    assert llmbus("ask", "Read:", bus=bus, stdin=piped).stdout == "Read:\n\nline 1\nline é\n"
    channels = "--channels", bus.channel_in, bus.channel_out
    assert llmbus("ask", "-n", "say a", *channels, bus=bus, stdin="unread").stdout == "a\n"


def test_ask_as_json(bus):
    reply = json.loads(llmbus("ask", "count 9", "--json", "--max_new_tokens", 3, bus=bus).stdout)
    assert (reply["text"], reply["finish_reason"]) == ("0 1", "length")
    failed = llmbus("ask", "hi", "--json", "--adapter", "absent", bus=bus)
    assert (failed.returncode, json.loads(failed.stdout)["error"]["code"]) == (1, "bad_request")


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [
        (["ask"], 2, "give a question"),
        (["ask", "hi", "--top-p", "7"], 2, "top_p must be"),
        (["ask", "hi", "--json-schema", "absent.json"], 2, "cannot read absent.json"),
        (["chat", "--queue", "unserved"], 1, "no worker serves the queue unserved"),
        (["status", "--redis-url", f"redis://127.0.0.1:{free_port()}"], 1, "does not answer"),
        (["templates", "vicunna"], 1, "did you mean vicuna"),
    ],
)
def test_failures_are_one_line(bus, arguments, status, problem):
    done = llmbus(*arguments, bus=bus)
    assert (done.returncode, done.stdout) == (status, "")
    assert problem in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("how", "status"), [("Ctrl-C", 130), ("closed pipe", 0)])
def test_ask_cancels_when_it_is_stopped(bus, how, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running("ask", "-n", "slow 3000", bus=bus, **pipes) as process:
        assert process.stdout.read(1) == b"0"
        process.send_signal(signal.SIGINT) if how == "Ctrl-C" else process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (status, b"")
    wait_until(lambda: not bus.redis.xlen(bus.key("requests")), 30)


def test_chat_from_a_pipe_keeps_and_resets_its_history(start):
    bus = start(load=scripted(turns_so_far))
    done = llmbus("chat", bus=bus, stdin='a\n"""\nb\nc\n"""\n/reset\nd\n/exit\ne\n')
    assert (done.returncode, done.stdout) == (0, "turn 1\nturn 2\nturn 1\n")


def test_ask_cuts_on_request_and_chat_cuts_and_says_so(start):
    bus, long = start("--max-context", 256, load=scripted(lambda _: "ok")), "word " * 30
    refused = llmbus("ask", long * 2, bus=bus)
    assert (refused.returncode, refused.stdout, "--truncate" in refused.stderr) == (1, "", True)
    cut = llmbus("ask", long * 2, "--truncate", "middle", bus=bus)
    assert (cut.stdout, "did not fit" in cut.stderr) == ("ok\n", True)
    chat = llmbus("chat", "--max-new-tokens", 8, bus=bus, stdin=f"{long}\n" * 2)
    assert (chat.stdout, chat.stderr.count("did not fit")) == ("ok\nok\n", 1)


@pytest.mark.parametrize("command", [["ask"], ["ask", "--json"], ["chat"]], ids=str)
def test_a_warning_reaches_whoever_asked(smol, command):
    schema = '{"type": "string", "format": "phone", "maxLength": 1}'
    done = llmbus(*command, "--json-schema", schema, bus=smol, stdin="Hi\n")
    assert done.stderr.startswith("[warning: ") and "phone" in done.stderr


def test_chat_at_a_terminal(bus):
    with at_terminal("chat", bus=bus) as terminal:
        terminal.expect("> ")
        terminal.type("ount 12\x01c\n")  # Ctrl-A goes to the start of the line
        terminal.expect(counted(12))
        terminal.expect("> ")
        terminal.type("slow 3000\n")
        terminal.expect(counted(5))
        terminal.type("\x03")
        terminal.expect("[cancelled]")
        wait_until(lambda: not bus.redis.xlen(bus.key("requests")), 30)
        terminal.expect("> ")
        terminal.type("count 7\n")
        terminal.expect(counted(7))
        terminal.expect("> ")
        terminal.type("\x04")
        assert terminal.process.wait() == 0


def test_a_model_cannot_command_the_terminal(start):
    bus = start(load=scripted(lambda _: "\x1b]0;title\x07end"))
    with at_terminal("ask", "hi", bus=bus) as terminal:
        assert terminal.expect("end") == "\ufffd]0;title\ufffd"
    assert llmbus("ask", "hi", bus=bus).stdout == "\x1b]0;title\x07end\n"


def test_status(start):
    bus = start("--max-batch", 1, "--max-new-tokens", 15_000)
    for _ in range(3):
        bus.submit(text="slow 3000")
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")) == 2)
    done = llmbus("status", bus=bus)
    assert "1 worker, 1 running, 2 waiting" in done.stdout
    assert "scripted" in done.stdout
    with running("status", "--watch", "--json", bus=bus, stdout=subprocess.PIPE) as process:
        assert [json.loads(process.stdout.readline())["waiting"] for _ in range(2)] == [2, 2]
    with at_terminal("status", "--watch", bus=bus, variables={"TERM": "xterm"}) as terminal:
        terminal.expect("2 waiting")
        bus.submit(text="slow 3000")
        terminal.expect("3 waiting")
    empty = llmbus("status", "--queue", "unserved", bus=bus)
    assert (empty.returncode, "no workers" in empty.stdout) == (3, True)


def test_templates_show_what_a_worker_renders(start):
    assert "\n  vicuna " in llmbus("templates").stdout
    bus = start("--prompt-template", "qwen_chat")
    conversation = "--system", "Be {brief}", "--turns", "Hi", "Hello", "Bye"
    offline = llmbus("templates", "qwen_chat", *conversation).stdout
    assert offline == llmbus("templates", "--worker", *conversation, bus=bus).stdout
    assert offline.startswith("<|im_start|>system\nBe {brief}<|im_end|>\n<|im_start|>user\nHi")
    assert offline.endswith("Bye<|im_end|>\n<|im_start|>assistant\n")
