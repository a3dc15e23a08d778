"""Starts each system that is compared, and asks it things the way its users would."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.workloads import RECORDS, Answer, Ask, Messages
from llmbus import AsyncClient, LlmbusError

START_SECONDS = 1200


class Capacity(NamedTuple):
    """What a system must hold that has the device to itself."""

    requests: int
    tokens: int  # of each request


@dataclass
class Running:
    ask: Ask
    process: psutil.Process
    stoppable: bool = True
    facts: dict[str, Any] = field(default_factory=dict)  # how it says that it runs the model

    def rest(self) -> None:
        """Stops its processes, in case they spin while idle."""
        self._signal(signal.SIGSTOP)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self.rest()

    def _signal(self, number: int) -> None:
        if self.stoppable:
            for member in [self.process, *self.process.children(recursive=True)]:
                member.send_signal(number)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def started(*command: object, **environment: str) -> Iterator[psutil.Process]:
    with tempfile.NamedTemporaryFile(prefix="llmbus-benchmark-") as log:
        options: Any = {"stdout": log, "stderr": subprocess.STDOUT, "env": os.environ | environment}
        process = psutil.Popen(list(map(str, command)), **options)
        try:
            yield process
        except (Exception, asyncio.CancelledError):  # A time limit cancels.
            print(Path(log.name).read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
            process.wait()


async def _once_ready(ask: Ask, process: psutil.Process) -> Running:
    """Ready means that a first request has been answered."""
    async with asyncio.timeout(START_SECONDS):
        while process.status() != psutil.STATUS_ZOMBIE:
            with suppress(OSError, LlmbusError):
                await ask([{"role": "user", "content": "Hi"}], 1, {})
                return Running(ask, process)
            await asyncio.sleep(0.1)
    raise RuntimeError("the server ended before it was ready")


@asynccontextmanager
async def _llmbus(
    options: Namespace,
    *flags: str,
    python: str = sys.executable,
    overrides: dict[str, Any] | None = None,
    **variables: str,
) -> AsyncIterator[Running]:
    port = free_port()
    serve = [python, "-m", "llmbus.cli", "serve", options.gguf or options.model]
    serve += ["--redis-port", port]
    # The vLLM environment runs llmbus from this checkout.
    paths = "harness", "templates", "plugins", os.environ.get("PYTHONPATH")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    serve += ["--redis-host", "127.0.0.1", *flags]
    serve += [] if "vllm" in flags else ["--device", options.device]  # vLLM finds its own
    if options.capacity:
        serve += ["--max-batch", options.capacity.requests]
        serve += ["--torch-dtype", "bf16", "--no-weight-cache"]
    elif options.device != "cpu":
        serve += ["--cache-memory", "4GiB"]  # all share one GPU

    async def ask(messages: Messages, tokens: int, fields: dict[str, Any]) -> Answer:
        asked = time.perf_counter()
        stream = client.stream(messages, max_new_tokens=tokens, **fields | (overrides or {}))
        arrivals = [time.perf_counter() async for _ in stream]
        reply = stream.reply
        return Answer(reply.text, reply.usage.completion_tokens, asked, arrivals)

    with (
        started("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""),
        started(*serve, **variables) as worker,
    ):
        async with AsyncClient(f"redis://127.0.0.1:{port}", queue="default") as client:
            running, info = await _once_ready(ask, worker), await client.info()
            facts = {key: info.get(key) for key in ("path", "dtype")}
            # Stopped, it would lose its lease. Idle, it takes a thousandth of a core.
            yield replace(running, stoppable=False, facts=facts)


async def _ask_openai(
    port: int, model: str, messages: Messages, tokens: int, fields: dict[str, Any]
) -> Answer:
    """Bare sockets: the client shares the cores, and must not handicap a peer."""
    request = {"model": model, "messages": messages, "max_tokens": tokens, **fields}
    body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}})
    answer = Answer("", 0, time.perf_counter(), [])
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    try:
        if b" 200 " not in (status := await reader.readline()):
            raise ConnectionError(status)
        while (line := await reader.readline()) and not line.startswith(b"data: [DONE]"):
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            if "error" in event:
                raise RuntimeError(event["error"])
            if event.get("choices") and (delta := event["choices"][0]["delta"].get("content")):
                answer.text += delta
                answer.arrivals.append(time.perf_counter())
            answer.tokens = (event.get("usage") or {}).get("completion_tokens", answer.tokens)
    finally:
        writer.close()
    return answer


@asynccontextmanager
async def _openai(options: Namespace, *command: object, **variables: str) -> AsyncIterator[Running]:
    port = free_port()
    with started(*command, "--host", "127.0.0.1", "--port", port, **variables) as server:
        yield await _once_ready(partial(_ask_openai, port, options.model), server)


def _llama_server(options: Namespace, *, unified: bool, flash: bool) -> Any:
    layers = 0 if options.device == "cpu" else 999
    threads = psutil.cpu_count(logical=False)
    # The least that holds the three main workloads: in one pool, or in 32 equal parts.
    slots, tokens = options.capacity or Capacity(32, 256 if unified else 1024)
    tokens += getattr(options, "template_tokens", 0)
    flags = ["-np", slots, "-c", slots * tokens, "-t", threads, "-tb", threads, "-ngl", layers]
    flags += ["--flash-attn", "on" if flash else "off"]
    flags += ["--kv-unified" if unified else "--no-kv-unified"]
    if options.capacity:  # No prompt comes twice, so copying slots to the host would only cost.
        flags += ["--cache-ram", 0]
    return _openai(options, options.llama_server, "-m", options.gguf, *flags)


def _vllm_variables(options: Namespace) -> dict[str, str]:
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if options.device == "cpu":
        openmp = Path(options.vllm_python).parents[1] / "lib/libiomp5.so"
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        variables |= {"LD_PRELOAD": str(openmp), "VLLM_CPU_KVCACHE_SPACE": options.vllm_cache}
        variables |= {"VLLM_CPU_OMP_THREADS_BIND": cores}  # or it keeps a core for its server
    return variables


def _vllm(options: Namespace, dtype: str) -> Any:
    server = [options.vllm_python, "-m", "vllm.entrypoints.openai.api_server"]
    flags = ["--model", options.model, "--dtype", dtype]
    flags += [] if options.device == "cpu" else ["--gpu-memory-utilization", "0.4"]
    return _openai(options, *server, *flags, **_vllm_variables(options))


@asynccontextmanager
async def _transformers(options: Namespace, way: str) -> AsyncIterator[Running]:
    port = free_port()

    async def ask(messages: Messages, tokens: int, fields: dict[str, Any]) -> Answer:
        asked = time.perf_counter()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            writer.write(json.dumps([messages, tokens]).encode() + b"\n")
            text, count = json.loads(await reader.readline())
        return Answer(text, count, asked, [time.perf_counter()])

    program = sys.executable, "-m", "benchmarks.generate_loop"
    with started(*program, way, options.model, options.device, port) as server:
        yield await _once_ready(ask, server)


_PLAIN = "--no-speculation"
_JSON = {"json_schema": RECORDS}
Start = Callable[[Namespace], AbstractAsyncContextManager[Running]]

OURS: dict[str, Start] = {
    "llmbus": lambda o: _llmbus(o, _PLAIN),
    "llmbus-bits8": lambda o: _llmbus(o, _PLAIN, "--bits", "8"),
    "llmbus-bits4": lambda o: _llmbus(o, _PLAIN, "--bits", "4"),
    "llmbus-bits4-native": lambda o: _llmbus(o, _PLAIN, "--bits", "4", "--quantizer", "native"),
    "llmbus-bits4-bnb": lambda o: _llmbus(o, _PLAIN, "--bits", "4", "--quantizer", "bitsandbytes"),
}
PEERS: dict[str, Start] = {
    "llama-server": partial(_llama_server, unified=False, flash=True),
    "llama-server-kvu": partial(_llama_server, unified=True, flash=True),
    "llama-server-nofa": partial(_llama_server, unified=False, flash=False),
    "llama-server-kvu-nofa": partial(_llama_server, unified=True, flash=False),
    "vllm": lambda o: _vllm(o, "bfloat16"),
    "vllm-fp32": lambda o: _vllm(o, "float32"),  # its better setting on a CPU without BF16
    "generate": partial(_transformers, way="loop"),
    "generate-batch": partial(_transformers, way="batch"),
}
# These show what one feature costs or saves, and count in no ratio.
FEATURES: dict[str, Start] = {
    "llmbus-speculation": _llmbus,
    "llmbus-sampling": lambda o: _llmbus(o, _PLAIN, overrides={"temperature": None}),
    "llmbus-schema": lambda o: _llmbus(o, overrides=_JSON),
    "llmbus-avx2": lambda o: _llmbus(o, _PLAIN, "--kernels", "avx2"),
    "llmbus-torch": lambda o: _llmbus(o, _PLAIN, "--kernels", "torch"),
    "llmbus-llamacpp": lambda o: _llmbus(o, _PLAIN, "--backend", "llamacpp"),
    "llmbus-vllm-fp32": lambda o: _llmbus(
        o, "--backend", "vllm", "--torch-dtype", "fp32", python=o.vllm_python, **_vllm_variables(o)
    ),
}
SYSTEMS = OURS | PEERS | FEATURES


def start(
    label: str, options: Namespace, capacity: Capacity | None = None
) -> AbstractAsyncContextManager[Running]:
    """A label is a system's name, and `@TYPE` if it is to serve that GGUF file.

    Without `capacity`, it shares the device with the others, and is sized for the main workloads.
    """
    name, _, kind = label.partition("@")
    return SYSTEMS[name](
        Namespace(**vars(options), gguf=options.files.get(kind), capacity=capacity)
    )
