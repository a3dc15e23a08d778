"""Reading pictures on llmbus, llama-server and a transformers loop: `python -m benchmarks.images`.

Each picture is drawn afresh with a number in it, so no cache helps, and an answer can be checked.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import openai
import psutil
from PIL import Image, ImageDraw

from benchmarks.systems import START_SECONDS, free_port, started
from llmbus import AsyncClient, LlmbusError

QUESTION = "What is the total on this receipt?"
PAGE, SLIP = (1024, 768), (1024, 256)  # SmolVLM cuts these into 13 tiles, and into 5.
AT_ONCE, NEW_TOKENS = 32, 32


class Answer(NamedTuple):
    text: str
    prompt_tokens: int


Ask = Callable[[bytes | None, int], Awaitable[Answer]]


def receipt(size: tuple[int, int], seed: int) -> tuple[bytes, str]:
    """Returns a JPEG file, and the total that it shows."""
    chance = random.Random(seed)
    image = Image.new("RGB", size, tuple(chance.randrange(225, 256) for _ in range(3)))
    total = f"{chance.randrange(10, 999)}.{chance.randrange(100):02}"
    lines = f"CORNER SHOP {seed}\nItems {chance.randrange(2, 30)}\nTOTAL {total}"
    ImageDraw.Draw(image).text((60, 30), lines, "black", font_size=52)
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue(), total


async def _ready(ask: Ask, server: psutil.Process) -> Ask:
    async with asyncio.timeout(START_SECONDS):
        while server.status() != psutil.STATUS_ZOMBIE:
            with suppress(LlmbusError, openai.APIError):
                await ask(None, 1)
                return ask
            await asyncio.sleep(0.2)
    raise RuntimeError("the server ended before it was ready")


@asynccontextmanager
async def _llmbus(*flags: object) -> AsyncIterator[Ask]:
    async def ask(image: bytes | None, tokens: int) -> Answer:
        fields: Any = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens}
        messages = [{"role": "user", "content": QUESTION}]
        reply = await client.ask(messages, images=[image] if image else None, **fields)
        return Answer(reply.text, reply.usage.prompt_tokens if reply.usage else 0)

    url = f"redis://127.0.0.1:{(port := free_port())}"
    serve = sys.executable, "-m", "llmbus.cli", "serve", "--redis-url", url, "--no-speculation"
    with (
        started("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""),
        started(*serve, *flags) as worker,
    ):
        async with AsyncClient(url, timeout=3600) as client:
            yield await _ready(ask, worker)


@asynccontextmanager
async def _llama_server(options: argparse.Namespace, flash: str) -> AsyncIterator[Ask]:
    async def ask(image: bytes | None, tokens: int) -> Answer:
        url = image and f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
        parts: list[Any] = [{"type": "image_url", "image_url": {"url": url}}] if url else []
        reply = await client.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}],
            max_tokens=tokens,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
        prompt_tokens = reply.usage.prompt_tokens if reply.usage else 0
        return Answer(reply.choices[0].message.content or "", prompt_tokens)

    port, threads = free_port(), psutil.cpu_count(logical=False)
    flags = ["-m", options.gguf, "--mmproj", options.mmproj, "--flash-attn", flash, "-t", threads]
    flags += ["-np", AT_ONCE, "-c", AT_ONCE * 1024, "--host", "127.0.0.1", "--port", port]
    address = f"http://127.0.0.1:{port}/v1"
    with started(options.llama_server, *flags) as server:
        async with openai.AsyncOpenAI(base_url=address, api_key="-", timeout=3600) as client:
            yield await _ready(ask, server)


@asynccontextmanager
async def _transformers(name: str) -> AsyncIterator[Ask]:
    """Generates for one picture after another, in the checkpoint's own dtype."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name).eval()

    async def ask(image: bytes | None, tokens: int) -> Answer:
        assert image
        parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        chat = [{"role": "user", "content": parts}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(image))], return_tensors="pt")
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        length = inputs["input_ids"].shape[1]
        output = model.generate(**inputs, **limits, do_sample=False)
        return Answer(processor.decode(output[0, length:]), length)

    yield ask


async def first_token(ask: Ask, seed: int) -> tuple[float, int]:
    image, _ = receipt(PAGE, seed)
    began = time.perf_counter()
    answer = await ask(image, 1)
    return time.perf_counter() - began, answer.prompt_tokens


async def burst(ask: Ask) -> dict[str, Any]:
    images, totals = zip(*(receipt(SLIP, 100 + seed) for seed in range(AT_ONCE)), strict=True)
    began = time.perf_counter()
    answers = await asyncio.gather(*(ask(image, NEW_TOKENS) for image in images))
    return {
        "seconds": round(time.perf_counter() - began, 1),
        "prompt_tokens": answers[0].prompt_tokens,
        "right": sum(total in each.text for total, each in zip(totals, answers, strict=True)),
    }


async def measure(options: argparse.Namespace) -> None:
    systems = {
        "llmbus": lambda: _llmbus(options.gguf, "--mmproj", options.mmproj),
        "llmbus-safetensors": lambda: _llmbus(options.model),
        "llmbus-bits8": lambda: _llmbus(options.model, "--bits", 8),
        "llama-server": lambda: _llama_server(options, "on"),
        "llama-server-nofa": lambda: _llama_server(options, "off"),
        "transformers": lambda: _transformers(options.model),
    }
    async with AsyncExitStack() as stack:
        asks = {
            n: await stack.enter_async_context(systems[n]()) for n in options.systems or systems
        }
        # The systems take turns, so that a change in the host's speed affects them all.
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in asks}
        for seed in range(options.repeats):
            for name, ask in asks.items():
                runs[name].append(await first_token(ask, seed))
        medians = {name: statistics.median(run[0] for run in runs[name]) for name in runs}
        for name, seconds in medians.items():
            figures = {"seconds": round(seconds, 2), "prompt_tokens": runs[name][0][1]}
            print("first token:", name, json.dumps(figures), flush=True)
        # Only the better of llama-server's two settings goes on.
        peers = sorted((name for name in asks if name.startswith("llama")), key=medians.__getitem__)
        for name, ask in asks.items():
            if name not in peers[1:] and not options.no_burst:
                print("burst:", name, json.dumps(await burst(ask)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--gguf", type=Path, required=True, help="that model as a GGUF file")
    parser.add_argument("--mmproj", type=Path, required=True, help="its tower")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--systems", nargs="+", help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="of the first token")
    parser.add_argument("--no-burst", action="store_true")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
