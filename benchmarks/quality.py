"""What each way of quantizing loses, on real text: `python -m benchmarks.quality --help`."""

import argparse
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from llmbus.backends.choose import load_model
from llmbus.engine.step_batch import Span, StepBatch
from llmbus.kernels.interface import PAGE_TOKENS
from llmbus.settings import Settings

WINDOW = 512
Windows = list[list[int]]


def windows_of(model: str, text: str, count: int) -> Windows:
    """From evenly spaced places. Every system gets these ids, so its tokenizer plays no part."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer.backend_tokenizer.encode(text).ids
    starts = [(len(ids) - WINDOW) * number // count for number in range(count)]
    return [ids[start : start + WINDOW] for start in starts]


@torch.no_grad()
def in_fp32(windows: Windows, name: str | Path, **options: Any) -> Tensor:
    """Plain transformers' log-probabilities, [window, place, vocabulary]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)
    return torch.cat([model(torch.tensor([ids])).logits for ids in windows]).log_softmax(2)


def as_served(windows: Windows, name: str | Path, **settings: Any) -> tuple[Tensor, int]:
    """The same from a back end, and the bytes of its weights."""
    model = load_model(Settings(model=str(name), device="cpu", max_context=WINDOW, **settings))
    runner, pages, logits = model.backend.runner, tuple(range(WINDOW // PAGE_TOKENS)), []
    for number, ids in enumerate(windows):
        span = Span(number, 0, tuple(ids), WINDOW, pages, ids, prompt_length=WINDOW)
        logits.append(runner.forward(StepBatch((span,))).logits)
        runner.release(number)
    return torch.stack(logits).log_softmax(2), model.facts["weight_bytes"]


def divergence(found: Tensor, exact: Tensor) -> float:
    """The mean KL divergence, in nats."""
    means = [(p.exp() * (p - q)).sum(1).mean() for p, q in zip(exact, found, strict=True)]
    return float(f"{torch.stack(means).mean():.3g}")


def perplexity(found: Tensor, windows: Windows) -> float:
    following = torch.tensor(windows)[:, 1:, None]
    return round(float(found[:, :-1].gather(2, following).mean().neg().exp()), 3)


def measure(
    model: str, widths: list[int], files: list[Path], windows: Windows
) -> Iterator[tuple[str, Any]]:
    exact = in_fp32(windows, model)
    yield "fp32", {"perplexity": perplexity(exact, windows)}

    def row(found: Tensor, size: int, dequantized: Tensor | None = None) -> dict[str, float]:
        gc.collect()  # the model that gave them
        own = {} if dequantized is None else {"kl_from_file": divergence(found, dequantized)}
        figures = {"kl": divergence(found, exact), "perplexity": perplexity(found, windows)}
        return {"megabytes": round(size / 1e6), **figures, **own}

    for bits in widths:
        yield f"--bits {bits}", row(*as_served(windows, model, bits=bits))
    for file in files:
        dequantized = in_fp32(windows, file.parent, gguf_file=file.name)
        for backend in "native", "llamacpp":
            served = as_served(windows, file, backend=backend)
            yield f"{file.stem} on {backend}", row(*served, dequantized)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--bits", nargs="*", type=int, default=[8, 4])
    parser.add_argument("--gguf", nargs="*", type=Path, default=[], help="files of that model")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens")
    parser.add_argument("--results", type=Path, default=Path("benchmarks/quality.json"))
    options = parser.parse_args()

    text = options.text.read_text() if options.text else "\n".join(topics.values())
    windows = windows_of(options.model, text, options.windows)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    found = results.setdefault(options.model, {})
    for name, figures in measure(options.model, options.bits, options.gguf, windows):
        found[name] = figures
        print(name, json.dumps(figures), flush=True)
    options.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
