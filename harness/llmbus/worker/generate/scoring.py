"""The `score` task: the logprob of each continuation of one prompt, or of the prompt itself.

`choices.py` and `turns.py` also use its functions that join texts and describe logprobs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from llmbus.cpu_pools import check_deadline
from llmbus.engine.jobs import Job, Output
from llmbus.protocol import Reply, RequestError
from llmbus.protocol.replies import Alternative, Score, TokenLogprob, Usage
from llmbus.text.codec import LONG_CHARACTERS, Tokenizer
from llmbus.text.truncation import Prompt
from llmbus.worker.generate.plan import Plan

MAX_SCORED_TOKENS = 4 << 20  # This limits the sum over all continuations, each with the prompt.
MAX_LOGPROBS = 1 << 18  # This limits one reply, alternatives included.
SEAM_CHARACTERS = 1024  # This much of a prompt's end is tokenized again with the continuation.


def scoring_jobs(plan: Plan) -> list[Job]:
    jobs = _jobs(plan)
    check_scoring_size(jobs)
    return jobs


def check_scoring_size(jobs: Sequence[Job]) -> None:
    count = sum(
        (len(job.prompt) - (job.score_from or 0)) * (1 + (job.logprobs or 0)) for job in jobs
    )
    if count > MAX_LOGPROBS:
        problem = f"the reply would hold over {MAX_LOGPROBS:,} log-probabilities"
        raise RequestError("too_large", f"{problem}; score less at once, or lower logprobs")


def _jobs(plan: Plan) -> list[Job]:
    if plan.request.echo:
        if not plan.continues_prompt:
            raise RequestError("unsupported", "an encoder-decoder gives its input no probability")
        return [replace(plan.job, max_new_tokens=0, score_from=1)] if plan.prompt.ids[1:] else []
    jobs, total = [], 0
    for number, text in enumerate(plan.request.score or ()):
        escaped = plan.prompter.escape(text)
        start, ids = continue_prompt(plan, plan.prompt, escaped, f"score[{number}]", total)
        if not start:  # A first token has no logprob, so another must precede it.
            start, ids = 1, sorted(plan.prompter.codec.tokenizer.eos_ids)[:1] + ids
        total += len(ids)
        jobs.append(replace(plan.job, prompt=ids, max_new_tokens=0, score_from=start))
    return jobs


def scores_reply(plan: Plan, results: list[list[Output]]) -> Reply:
    # A prompt of one token has no job, since nothing in it can be scored.
    results = results or [[]]
    scores = []
    for text, outputs in zip(plan.request.score or [plan.prompt.text], results, strict=True):
        tokens = [token for output in outputs for token in output.tokens]
        found = [score for output in outputs for score in output.scores]
        logprobs = [score.logprob for score in found]
        scores.append(Score(text, sum(logprobs), logprobs))
        if plan.request.logprobs is not None:
            scores[-1].logprobs = describe_scores(plan.prompter.codec.tokenizer, tokens, found)
    cached = min((outputs[0].cached_tokens for outputs in results if outputs), default=0)
    usage = Usage(len(plan.prompt.ids), 0, cached, image_tokens=plan.prompt.image_tokens)
    return Reply(text="", finish_reason="stop", scores=scores, usage=usage)


def describe_scores(
    tokenizer: Tokenizer,
    tokens: Iterable[int],
    scores: Iterable[tuple[float, Sequence[tuple[int, float]]]],
) -> list[TokenLogprob]:
    """Turns each token's logprob and alternatives into the form that replies carry."""

    def about(token: int, logprob: float) -> dict[str, Any]:
        check_deadline()
        # It is decoded behind another token, or some tokenizers would drop its leading space.
        text = tokenizer.decode([anchor, token]).removeprefix(before)
        raw = list(tokenizer.token_bytes(token)) if "\ufffd" in text else None
        return {"token": text, "id": token, "logprob": logprob, "bytes": raw}

    anchor = min(tokenizer.eos_ids, default=0)
    before = tokenizer.decode([anchor])
    return [
        TokenLogprob(
            **about(token, logprob), top_logprobs=[Alternative(**about(*o)) for o in others]
        )
        for token, (logprob, others) in zip(tokens, scores, strict=True)
    ]


def continue_prompt(
    plan: Plan, prompt: Prompt, text: str, name: str, tokens_so_far: int, *, spare: int = 0
) -> tuple[int, list[int]]:
    """Returns the index at which `text` begins, and the tokens of the prompt and `text` together.

    `name` is the request's field that the text came from, and `tokens_so_far` counts the earlier
    continuations. `spare` tokens of the context must stay free.
    """
    start, ids = _join(plan, prompt, text)
    if len(ids) + spare > plan.context:
        count = f"{'at least ' * (len(text) > LONG_CHARACTERS)}{len(ids) + spare}"
        counts = f"{count} tokens with the prompt, and the context holds {plan.context}"
        raise RequestError("context_overflow", f"{name} has {counts}. Shorten it")
    if len(ids) == start:
        raise RequestError("bad_request", f"{name} has no tokens")
    if tokens_so_far + len(ids) > MAX_SCORED_TOKENS:
        limit = f"over {MAX_SCORED_TOKENS:,} tokens; send fewer at once"
        raise RequestError("too_large", f"the continuations, each with the prompt, are {limit}")
    return start, ids


def _join(plan: Plan, prompt: Prompt, text: str) -> tuple[int, list[int]]:
    """Tokenizes the prompt and `text` as one text, which is how the model saw text in training.

    A token that spans the boundary belongs to the continuation.
    """
    codec = plan.prompter.codec
    if not plan.continues_prompt or not prompt.text:
        return len(prompt.ids), [*prompt.ids, *codec.encode(text, max_tokens=plan.context)]
    # Only the end of the prompt can merge with what follows.
    seam = prompt.text[-SEAM_CHARACTERS:]
    alone = codec.encode(seam)
    joined = codec.encode(seam + text, max_tokens=plan.context + len(alone))
    pairs = zip(alone, joined, strict=False)
    same = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(alone), len(joined)))
    start = len(prompt.ids) - len(alone[same:])
    # The model wrote that end itself, in other tokens than the tokenizer would choose.
    if prompt.ids[start:] != alone[same:]:
        return len(prompt.ids), [
            *prompt.ids,
            *codec.encode(text, continues=True, max_tokens=plan.context),
        ]
    return start, [*prompt.ids[:start], *joined[same:]]
