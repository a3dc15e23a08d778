"""How many small tasks an agent solves on llmbus and on llama-server, from one GGUF file.

`python -m benchmarks.agents --gguf FILE --llama-server PROGRAM`. Both get the same requests, and
the sampling that SmolLM3's makers suggest.
"""

import argparse
import asyncio
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import psutil

from benchmarks.agent_tasks import TASKS, TOOLS, Task, run_tool
from benchmarks.systems import START_SECONDS, free_port, started
from llmbus.text.reasoning import ENOUGH_THOUGHT

AT_ONCE = 20
MAX_TURNS = 4
BUDGET = 30
_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 0, "min_p": 0, "max_tokens": 2048}
_THINK = {"chat_template_kwargs": {"enable_thinking": True}}
MODES: dict[str, dict[str, Any]] = {
    "off": {"chat_template_kwargs": {"enable_thinking": False}},
    "on": _THINK | {"reasoning_effort": "high"},
    "budget": _THINK | {"reasoning_effort": "high", "reasoning_budget": BUDGET},
}
_CONTROL = re.compile(r"<\|\w+\|>|</?(think|tool_call|tool_response)>")


async def attempt(client: openai.AsyncOpenAI, task: Task, fields: dict[str, Any]) -> dict[str, Any]:
    """Runs the tool loop of one task, and returns its conversation and its marks."""
    messages: list[Any] = [{"role": "user", "content": task.question}]
    if task.schema:
        typed = {"type": "json_schema", "json_schema": {"name": "answer", "schema": task.schema}}
        fields = fields | {"response_format": typed}
    calls, answer, error = 0, "", None
    for _ in range(MAX_TURNS):
        try:
            reply = await client.chat.completions.create(
                model="default", messages=messages, extra_body=_SAMPLING | {"tools": TOOLS} | fields
            )
        except openai.APIStatusError as failure:
            error = failure.message
            break
        said = reply.choices[0].message.to_dict()
        kept = "role", "content", "reasoning_content", "tool_calls"
        messages.append({key: said[key] for key in kept if said.get(key) is not None})
        if not (made := messages[-1].get("tool_calls")):
            answer = messages[-1].get("content", "")
            break
        calls += len(made)
        messages += (
            {"role": "tool", "tool_call_id": call["id"], "content": run_tool(**call["function"])}
            for call in made
        )
    texts = (m.get(key, "") for m in messages for key in ("content", "reasoning_content"))
    leaks = any(map(_CONTROL.search, texts))
    marks = {"kind": task.kind, "solved": task.is_solved(answer, calls), "leaks": leaks}
    return marks | {"error": error, "messages": messages}


async def run_mode(port: int, fields: dict[str, Any], seeds: list[int]) -> list[dict[str, Any]]:
    room = asyncio.Semaphore(AT_ONCE)

    async def one(task: Task, seed: int) -> dict[str, Any]:
        async with room:
            return await attempt(client, task, fields | {"seed": seed})

    address = f"http://127.0.0.1:{port}/v1"
    async with openai.AsyncOpenAI(base_url=address, api_key="unused", timeout=3600) as client:
        # Each task has seeds of its own, or all would make their first choice by the same draw.
        runs = (one(task, 100 * seed + n) for seed in seeds for n, task in enumerate(TASKS))
        return await asyncio.gather(*runs)


@contextmanager
def _llmbus(options: argparse.Namespace, port: int) -> Iterator[psutil.Process]:
    redis_port = free_port()
    llmbus, where = (sys.executable, "-m", "llmbus.cli"), f"redis://127.0.0.1:{redis_port}"
    with (
        started("redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", ""),
        started(*llmbus, "gateway", "--redis-url", where, "--port", port, "--timeout", 3600),
        started(*llmbus, "serve", options.gguf, "--redis-url", where) as worker,
    ):
        yield worker


def _llama_server(options: argparse.Namespace, port: int) -> Any:
    threads = psutil.cpu_count(logical=False)
    flags = "-np", AT_ONCE, "-c", AT_ONCE * 4096, "-t", threads, "--host", "127.0.0.1"
    return started(options.llama_server, "-m", options.gguf, "--port", port, *flags)


def _wait_until_ready(port: int, server: psutil.Process) -> None:
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    greeting: Any = [{"role": "user", "content": "Hi"}]
    deadline = time.monotonic() + START_SECONDS
    while server.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        try:
            client.chat.completions.create(model="default", messages=greeting, max_tokens=1)
        except openai.APIError:
            time.sleep(0.5)
        else:
            return
    raise RuntimeError("the server did not become ready")


def summary(attempts: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "attempts": len(attempts),
        "solved": sum(each["solved"] for each in attempts),
        "with_control_tokens": sum(each["leaks"] for each in attempts),
        "refused": sum(bool(each["error"]) for each in attempts),
        "solved_by_kind": Counter(each["kind"] for each in attempts if each["solved"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True, help="SmolLM3-3B in Q8_0")
    parser.add_argument("--llama-server", type=Path, help="without it, only llmbus runs")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2], help="a run for each")
    parser.add_argument("--conversations", type=Path, help="a file for all that was said")
    options = parser.parse_args()

    systems = {"llmbus": _llmbus} | (
        {"llama-server": _llama_server} if options.llama_server else {}
    )
    said = {}
    for name, start in systems.items():
        with start(options, port := free_port()) as server:
            _wait_until_ready(port, server)
            for mode in options.modes:
                fields, began = dict(MODES[mode]), time.monotonic()
                if name == "llama-server" and "reasoning_budget" in fields:
                    fields["thinking_budget_tokens"] = fields.pop("reasoning_budget")
                    fields["reasoning_budget_message"] = ENOUGH_THOUGHT  # It has none by default.
                found = said[f"{name} {mode}"] = asyncio.run(run_mode(port, fields, options.seeds))
                seconds = {"seconds": round(time.monotonic() - began)}
                print(name, mode, json.dumps(summary(found) | seconds), flush=True)
                if options.conversations:
                    options.conversations.write_text(json.dumps(said, indent=1))


if __name__ == "__main__":
    main()
