"""Beam search, as transformers defines it without `early_stopping`. `tasks.py` calls it.

Each beam is extended by a job of one token, so any back end that reports its best tokens can take
part. Our own back ends fork such a job from the one that it continues, and compute a single row for
it.
"""

from dataclasses import dataclass, replace

from llmbus.engine.model_thread import Engine
from llmbus.worker.generate.plan import Plan


@dataclass(frozen=True)
class Beam:
    tokens: list[int]
    # The score is the sum of the logprobs. A finished beam's is divided by length **
    # length_penalty.
    score: float
    stopped: bool = False


async def search(plan: Plan, engine: Engine) -> list[Beam]:
    """Returns the finished beams, best first."""
    width, job = plan.request.num_beams, plan.job
    longest = min(job.max_new_tokens, plan.context - len(job.prompt))
    branches = 2 * width + len(job.stop_ids)
    one_token = replace(job, max_new_tokens=1, branches=branches)
    running, finished = [Beam([], 0.0)], list[Beam]()

    for length in range(1, longest + 1):
        results = await engine.run_all([replace(one_token, generated=b.tokens) for b in running])
        candidates = [
            (beam.score + logprob, beam, token)
            for beam, outputs in zip(running, results, strict=True)
            for token, logprob in outputs[0].scores[0].alternatives
            if token not in job.sampling.suppressed_ids  # vLLM reports suppressed tokens too.
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        divisor = length**plan.request.length_penalty
        running = []
        for rank, (score, beam, token) in enumerate(candidates):
            tokens = [*beam.tokens, token]
            stopped = token in job.stop_ids or _holds_stop_word(plan, tokens)
            if not stopped and length < longest:
                running.append(Beam(tokens, score))
            elif rank < width:
                finished.append(Beam(tokens, score / divisor, stopped))
            if len(running) == width or (length == longest and rank == width):
                break
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        if not running or (
            len(finished) == width and running[0].score / divisor <= finished[-1].score
        ):
            break
    return finished


def _holds_stop_word(plan: Plan, tokens: list[int]) -> bool:
    if not plan.rules.stop_words:
        return False
    reach = max(len(word.encode()) for word in plan.rules.stop_words) + 1
    tail = plan.prompter.codec.tokenizer.decode(tokens[-reach:])
    return any(word in tail for word in plan.rules.stop_words)
