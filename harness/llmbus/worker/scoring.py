"""The log-probability of each continuation of one prompt, or of the prompt itself."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from llmbus.engine.jobs import Job, Output
from llmbus.lanes import checkpoint
from llmbus.protocol import Reply, RequestError
from llmbus.protocol.replies import Alternative, Score, TokenLogprob, Usage
from llmbus.text.codec import LONG_CHARACTERS, Tokenizer
from llmbus.worker.plan import Plan

MAX_SCORED_TOKENS = 4 << 20  # prompt and continuation, over all continuations
MAX_LOGPROBS = 1 << 18  # in one reply, alternatives included
_SEAM_CHARACTERS = 1024


def scoring_jobs(plan: Plan) -> list[Job]:
    jobs = _jobs(plan)
    tokens = sum(len(job.prompt) - (job.score_from or 0) for job in jobs)
    if tokens * (1 + (plan.request.logprobs or 0)) > MAX_LOGPROBS:
        problem = f"the reply would hold over {MAX_LOGPROBS:,} log-probabilities"
        raise RequestError("too_large", f"{problem}; score less at once, or lower logprobs")
    return jobs


def _jobs(plan: Plan) -> list[Job]:
    if plan.request.echo:
        if not plan.continues_prompt:
            raise RequestError("unsupported", "an encoder-decoder gives its input no probability")
        return [replace(plan.job, max_new_tokens=0, score_from=1)] if plan.prompt.ids[1:] else []
    jobs, total = [], 0
    for number, text in enumerate(plan.request.score or ()):
        kept, ids = _join(plan, plan.prompter.escape(text))
        if len(ids) > plan.context:
            count = f"{'at least ' * (len(text) > LONG_CHARACTERS)}{len(ids)}"
            counts = f"{count} tokens with the prompt, and the context holds {plan.context}"
            raise RequestError("context_overflow", f"score[{number}] has {counts}. Shorten it")
        if len(ids) == kept:
            raise RequestError("bad_request", f"score[{number}] has no tokens")
        if (total := total + len(ids)) > MAX_SCORED_TOKENS:
            limit = f"over {MAX_SCORED_TOKENS:,} tokens; send fewer at once"
            raise RequestError("too_large", f"the continuations, each with the prompt, are {limit}")
        jobs.append(replace(plan.job, prompt=ids, max_new_tokens=0, score_from=kept))
    return jobs


def scores_reply(plan: Plan, results: list[list[Output]]) -> Reply:
    results = results or [[]]  # a lone token has nothing to follow
    scores = []
    for text, outputs in zip(plan.request.score or [plan.prompt.text], results, strict=True):
        tokens = [token for output in outputs for token in output.tokens]
        found = [score for output in outputs for score in output.scores]
        logprobs = [score.logprob for score in found]
        scores.append(Score(text, sum(logprobs), logprobs))
        if plan.request.logprobs is not None:
            scores[-1].logprobs = describe_scores(plan.prompter.codec.tokenizer, tokens, found)
    cached = min((outputs[0].cached_tokens for outputs in results if outputs), default=0)
    usage = Usage(len(plan.prompt.ids), 0, cached)
    return Reply(text="", finish_reason="stop", scores=scores, usage=usage)


def describe_scores(
    tokenizer: Tokenizer,
    tokens: Iterable[int],
    scores: Iterable[tuple[float, Sequence[tuple[int, float]]]],
) -> list[TokenLogprob]:
    def about(token: int, logprob: float) -> dict[str, Any]:
        checkpoint()
        # Behind another token, or some tokenizers would drop its leading space.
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


def _join(plan: Plan, text: str) -> tuple[int, list[int]]:
    """How many tokens of the prompt remain, and all the tokens.

    The two are tokenized as one text, as the model saw text in training. A token that spans the
    boundary belongs to the continuation.
    """
    codec, prompt = plan.prompter.codec, plan.prompt
    if not plan.continues_prompt or not prompt.text:
        return len(prompt.ids), [*prompt.ids, *codec.encode(text, most=plan.context)]
    # Only the end of the prompt can merge with what follows.
    seam = prompt.text[-_SEAM_CHARACTERS:]
    alone = codec.encode(seam)
    joined = codec.encode(seam + text, most=plan.context + len(alone))
    pairs = zip(alone, joined, strict=False)
    same = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(alone), len(joined)))
    kept = (
        prompt.ids[: len(prompt.ids) - (len(alone) - same)] or sorted(codec.tokenizer.eos_ids)[:1]
    )
    return len(kept), [*kept, *joined[same:]]
