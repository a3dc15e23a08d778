"""The `llmbus` command as a process, through pipes or at a terminal, and the docs' examples."""

import io
import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import psutil

from llmbus.cli import main
from tests.support.servers import wait_until
from tests.support.workers import PATIENCE, ROOT, ProcessWorker

LLMBUS = (sys.executable, "-m", "llmbus.cli")


def with_constants(constants):
    """Returns a `command` that sets constants of the gateway, so that a test need not wait.

    Each key is a dotted path under `llmbus.gateway`.
    """
    code = ["import sys; from importlib import import_module; from llmbus.cli import main"]
    for path, value in constants.items():
        module, _, name = path.rpartition(".")
        module = f"import_module('llmbus.gateway.{module}')"
        code.append(f"assert {module}.{name}; {module}.{name} = {value!r}")
    return sys.executable, "-c", "; ".join([*code, "sys.exit(main())"])


# This gateway finds a new batch at once, where a real one looks every second.
EAGER = with_constants({"batches.service._POLL_SECONDS": 0.05})


def on_scripted_workers(name):
    """Returns a `command` that is `llmbus demo` or `llmbus up`, on the scripted model."""
    return (
        sys.executable,
        "-c",
        f"import os, sys; from llmbus.cli import _run, {name};"
        "os.environ['PYTHONPATH'] = os.pathsep.join([os.getcwd(), *sys.path]);"
        "worker = sys.executable, '-m', 'tests.support.scripted';"
        f"sys.exit(_run(lambda: {name}.main(sys.argv[1:], worker_command=worker)))",
    )


SCRIPTED_UP = on_scripted_workers("up")


def environment(bus=None, **more):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("LLMBUS_")}
    return clean | ({"LLMBUS_REDIS_URL": bus.url, "LLMBUS_QUEUE": bus.queue} if bus else {}) | more


def llmbus(*arguments, bus=None, stdin=b"", command=LLMBUS, **variables):
    """Runs to its end. The output is decoded with its line ends left alone."""
    done = subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=environment(bus, **variables),
        timeout=PATIENCE,
        check=False,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr
    return done


def llmbus_here(*arguments, bus=None, stdin=b""):
    """Like `llmbus`, but in this process, which is much quicker."""
    given = stdin.encode() if isinstance(stdin, str) else stdin
    streams = {"stdin": io.BytesIO(given), "stdout": io.BytesIO(), "stderr": io.BytesIO()}
    on_terminate = signal.getsignal(signal.SIGTERM)
    texts = {n: io.TextIOWrapper(data, "utf-8", write_through=True) for n, data in streams.items()}
    with mock.patch.multiple(sys, **texts), mock.patch.dict(os.environ, environment(bus), True):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as error:
            status = error.code
        finally:
            signal.signal(signal.SIGTERM, on_terminate)
        written = (streams[name].getvalue().decode() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(arguments, status, *written)


@contextmanager
def running(*arguments, bus=None, command=LLMBUS, variables=None, **options):
    environ = environment(bus, **variables or {})
    with subprocess.Popen([*command, *map(str, arguments)], env=environ, cwd=ROOT, **options) as p:
        try:
            yield p
        finally:
            p.kill()


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor = process, descriptor
        self.screen, self._seen = "", 0

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def expect(self, text):
        """Waits for `text`, and returns what came between the last expected text and it."""

        def found():
            while select.select([self._descriptor], [], [], 0)[0] and text not in self._unseen:
                try:
                    self.screen += os.read(self._descriptor, 65536).decode(errors="replace")
                except OSError:
                    raise AssertionError(f"it ended before {text!r}: {self.screen}") from None
            return text in self._unseen

        wait_until(found, PATIENCE)
        before = self._unseen.partition(text)[0]
        self._seen += len(before + text)
        return before

    @property
    def _unseen(self):
        return self.screen[self._seen :]


@contextmanager
def at_terminal(*arguments, command=LLMBUS, **options):
    ours, theirs = os.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = (sys.executable, "-c", login, *command)
    try:
        with running(*arguments, command=command, stdin=theirs, **options) as process:
            os.close(theirs)
            yield Terminal(process, ours)
    finally:
        os.close(ours)


@contextmanager
def doomed_gateway(*flags, bus=None, command=LLMBUS, **variables):
    """Yields the process, with its `address`, and then kills it."""
    options = {"bus": bus, "variables": variables, "stderr": subprocess.PIPE, "text": True}
    with running("gateway", "--port", 0, *flags, command=command, **options) as process:
        line = process.stderr.readline()
        found = re.search(r"http://[\d.]+:(\d+)", line)
        assert found, line + process.stderr.read()
        process.address, process.port = found[0], int(found[1])
        yield process


@contextmanager
def gateway(*flags, **options):
    """Yields its address."""
    with doomed_gateway(*flags, **options) as process:
        yield process.address
        process.terminate()
        log = process.stderr.read()
        assert "Traceback" not in log, log
        assert process.wait() == 0


@contextmanager
def up(*arguments, command=SCRIPTED_UP, cwd=ROOT, **variables):
    """Yields `llmbus up` once it serves, with its `address` and `children`, and then kills it."""
    options = {"command": command, "cwd": cwd, "env": environment(LLMBUS_LEASE="1", **variables)}
    with ProcessWorker(*arguments, "--port", 0, **options) as own:
        wait_until(lambda: "serving" in own.log or own.process.poll() is not None, 600)
        assert own.process.poll() is None, own.log
        own.address = re.search(r"http://[\d.]+:\d+", own.log)[0]
        own.children = lambda: psutil.Process(own.process.pid).children(recursive=True)
        yield own
        assert "Traceback" not in own.log


def examples(page, language="python"):
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks
