"""One stream's speed with drafts from Qwen3.5's MTP layer, at forced acceptance rates.

    python -m benchmarks.random_models Qwen3.5-0.8B FOLDER
    python -m benchmarks.drafts --add-layer FOLDER    # then convert and quantize it, if you like
    python -m benchmarks.drafts FOLDER_OR_GGUF...

Random weights guess nothing. So the layer runs as usual, and each token that it drafts is then made
right with the forced probability, and wrong otherwise. The engine is not told the rate. Speeds are
those of the step loop, without Redis.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from llmbus.backends.choose import load_model
from llmbus.engine.jobs import Job, Sampling
from llmbus.settings import Settings
from tests.support.mtp import ForcedAcceptance, add_mtp

PLAIN, RATES = "without drafts", (0, 0.6, 0.8)
TURN = 8  # tokens that one back end writes before the next has its turn


class Stream:
    """A job on one back end, with the time and the steps that it has taken."""

    def __init__(self, backend: Any, job: Job) -> None:
        self._backend = backend
        self.tokens: list[int] = []
        self.steps = 0
        self.seconds = 0.0
        backend.add(job)
        self.advance(1)
        self.prompt_seconds, self.seconds, self.steps = self.seconds, 0.0, 0

    def advance(self, length: int) -> None:
        began = time.perf_counter()
        while len(self.tokens) < length:
            self.tokens += [token for output in self._backend.step() for token in output.tokens]
            self.steps += 1
        self.seconds += time.perf_counter() - began


def rounds(model: str, options: argparse.Namespace) -> Iterator[dict[str, Stream]]:
    """Yields each round's streams. They take turns, so that a change in the host affects all."""

    def load(*, drafts: bool) -> Any:
        flags = {"bits": options.bits, "device": options.device, "max_context": 8192}
        return load_model(Settings(model=model, no_speculation=not drafts, **flags)).backend

    plain = load(drafts=False)
    backends = {f"forced acceptance of {rate:.0%}": load(drafts=True) for rate in RATES}
    if not all(backend.mtp for backend in backends.values()):
        raise SystemExit(f"{model} has no MTP layer; see --add-layer")
    forcings = list(map(ForcedAcceptance, backends.values(), RATES))
    for seed in range(1 << 30):
        # Hot sampling keeps the text from repeating itself, which would bring other drafts.
        sampling = Sampling(temperature=100, top_k=20, seed=seed)
        prompt = random.Random(seed).choices(range(300, 40_000), k=options.prompt)
        length = options.tokens + 1 if seed else 4 * TURN
        job = Job(prompt, length, sampling=sampling)
        streams = {name: Stream(each, job) for name, each in ({PLAIN: plain} | backends).items()}
        known, *drafting = streams.values()
        for end in range(TURN, length + TURN, TURN):
            known.advance(min(end + TURN, length))  # It leads, to tell the others what is right.
            for forcing, stream in zip(forcings, drafting, strict=True):
                forcing.expect([job], [known.tokens])
                stream.advance(min(end, length))
        assert all(stream.tokens == known.tokens for stream in drafting), "the text changed"
        if seed:  # A short first round touches the memory, and gives the engine a first rate.
            yield streams


def report(model: str, options: argparse.Namespace) -> None:
    deadline, runs = time.monotonic() + options.seconds, defaultdict(list)
    for streams in rounds(model, options):
        for name, stream in streams.items():
            runs[name].append(stream)
        last = sum(stream.prompt_seconds + stream.seconds for stream in streams.values())
        if time.monotonic() + 1.2 * last > deadline:
            break
    print(f"{model}: {len(runs[PLAIN])} rounds of {options.prompt} + {options.tokens} tokens")
    plain_seconds = sum(stream.seconds for stream in runs[PLAIN])
    for name, found in runs.items():
        tokens, seconds = options.tokens * len(found), sum(stream.seconds for stream in found)
        reading = options.prompt / statistics.median(stream.prompt_seconds for stream in found)
        print(
            f"  {name:26}{tokens / seconds:6.1f} tokens a second, {plain_seconds / seconds:.2f}x; "
            f"{tokens / sum(stream.steps for stream in found):.2f} tokens a step; "
            f"prompts at {reading:.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", help="checkpoints or GGUF files")
    parser.add_argument("--add-layer", action="store_true", help="only add a random MTP layer")
    parser.add_argument("--seconds", type=float, default=80, help="for each model, with loading")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--bits", type=int)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for model in options.models:
        if options.add_layer:
            add_mtp(model)
        else:
            report(model, options)


if __name__ == "__main__":
    main()
