"""What is asked of each system. Every repeat gets fresh prompts, the same for all systems."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

GREEDY = {"temperature": 0, "ignore_eos": True}
RECORDS = {
    "type": "array",
    "minItems": 50,  # more than any reply has room for, so that the lengths stay as they are
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 30},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["admin", "editor", "guest"]},
        },
        "required": ["name", "age", "role"],
        "additionalProperties": False,
    },
}
PASSAGES = Path(__file__).with_name("passages.txt").read_text().strip().split("\n\n")
EDITS = [
    "Correct any spelling mistakes in this text and write it out again in full:",
    "Copy out the sentences of this text that contain a number:",
    "Rewrite this text, changing nothing but the names of people:",
]


@dataclass
class Answer:
    text: str
    tokens: int
    asked: float
    arrivals: list[float]  # of its chunks
    untimed: float = 0  # seconds that do not count toward the rate


Messages = list[dict[str, str]]
Ask = Callable[[Messages, int, dict[str, Any]], Awaitable[Answer]]


class Words:
    """Texts of an exact length, made of words that are one token each."""

    def __init__(self, model: str, seed: str) -> None:
        file = Path(model, "tokenizer.json")
        tokenizer = (
            Tokenizer.from_file(str(file)) if file.exists() else Tokenizer.from_pretrained(model)
        )
        vocabulary = tokenizer.get_vocab()
        words = (t[1:] for t, i in vocabulary.items() if t[0] == "Ġ" and i < 8000 and len(t) > 3)
        self._words = sorted(word for word in words if word.isascii() and word.islower())
        self.random = random.Random(seed)

    def __call__(self, tokens: int) -> str:
        return " ".join(self.random.choices(self._words, k=tokens))


def _user(text: str) -> Messages:
    return [{"role": "user", "content": text}]


async def solo(ask: Ask, words: Words, tokens: int = 128) -> list[Answer]:
    return [await ask(_user(words(40)), tokens, GREEDY) for _ in range(3)]


async def streams(ask: Ask, words: Words, count: int = 128, tokens: int = 256) -> list[Answer]:
    """Replies of one length, so that the batch stays full."""
    return await asyncio.gather(*(ask(_user(words(40)), tokens, GREEDY) for _ in range(count)))


async def mixed(
    ask: Ask, words: Words, count: int = 256, lengths: range = range(100, 1025)
) -> list[Answer]:
    """Requests that come at once, each with a prompt and a reply of any of those lengths."""
    length = partial(words.random.choice, lengths)
    asks = [ask(_user(words(length())), length(), GREEDY) for _ in range(count)]
    return await asyncio.gather(*asks)


async def burst(ask: Ask, words: Words, count: int = 32) -> list[Answer]:
    asks = [ask(_user(words(40)), 32 + 4 * (i % 32), GREEDY) for i in range(count)]
    return await asyncio.gather(*asks)


async def chat(ask: Ask, words: Words) -> list[Answer]:
    system = {"role": "system", "content": words(660)}

    async def converse(texts: list[str]) -> list[Answer]:
        messages, answers = [system], []
        for text in texts:
            messages += _user(text)
            answers.append(await ask(messages, 32, GREEDY))
            messages.append({"role": "assistant", "content": answers[-1].text})
        return answers

    conversations = [converse([words(24) for _ in range(4)]) for _ in range(8)]
    return [answer for answers in await asyncio.gather(*conversations) for answer in answers]


async def stall(ask: Ask, words: Words) -> list[Answer]:
    """Four streams, which a 4,000-token prompt joins. What counts is their longest gap."""
    running = asyncio.gather(*(ask(_user(words(10)), 200, GREEDY) for _ in range(4)))
    await asyncio.sleep(0.5)
    await ask(_user(words(4000)), 1, GREEDY)
    return await running


async def prefill(ask: Ask, words: Words, count: int = 1, tokens: int = 768) -> list[Answer]:
    """Counts each prompt's tokens in place of the generated one."""
    answers = await asyncio.gather(*(ask(_user(words(tokens)), 1, GREEDY) for _ in range(count)))
    return [replace(answer, tokens=tokens) for answer in answers]


async def long_reply(ask: Ask, words: Words) -> list[Answer]:
    """128 tokens after a prompt of 6,000. Only the time from the first token on counts."""
    answer = await ask(_user(words(6000)), 129, GREEDY)
    return [replace(answer, tokens=128, untimed=answer.arrivals[0] - answer.asked)]


async def rewrite(ask: Ask, words: Words) -> list[Answer]:
    """Editing and extracting, with natural endings: under `ignore_eos` small models loop."""
    texts = words.random.sample(PASSAGES, len(EDITS))
    prompts = [f"{edit}\n\n{text}" for edit, text in zip(EDITS, texts, strict=True)]
    return [await ask(_user(prompt), 200, {"temperature": 0}) for prompt in prompts]


async def prose(ask: Ask, words: Words) -> list[Answer]:
    """Free writing, which drafts cannot help: it shows what they cost."""
    prompts = [f"Write a story about these things: {words(3)}." for _ in range(3)]
    return [await ask(_user(p), 128, {"temperature": 0.8, "seed": 1}) for p in prompts]


Workload = Callable[[Ask, Words], Awaitable[list[Answer]]]
WORKLOADS: dict[str, Workload] = {
    "solo": solo,
    "burst": burst,
    "chat": chat,
    "burst-x10": partial(burst, count=320),
    "stall": stall,
    "prefill": prefill,
    "long-prompt": partial(prefill, tokens=6000),
    "long-reply": long_reply,
    "rewrite": rewrite,
    "prose": prose,
    "prompts": partial(prefill, count=32, tokens=1024),
    "streams": streams,
    "mixed": mixed,
}
