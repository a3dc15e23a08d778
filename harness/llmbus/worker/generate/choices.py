"""Answers a request that has `choices` by scoring each choice whole. `turns.py` calls it.

Generating under a constraint would commit to a first token, and a likely first token can begin an
unlikely choice. So every choice is scored as the beginning of the answer.
"""

import asyncio
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from llmbus.cpu_pools import CpuPools
from llmbus.engine.jobs import Job, TokenScore
from llmbus.engine.model_thread import Engine
from llmbus.protocol import RequestError
from llmbus.text.truncation import Prompt
from llmbus.worker.generate.plan import Plan
from llmbus.worker.generate.scoring import SEAM_CHARACTERS, check_scoring_size, continue_prompt


@dataclass
class Spelling:
    """One way to tokenize a choice behind the prompt, with the model's scores for it."""

    choice: int  # This is an index into the request's choices.
    tokens: list[int]  # The prompt's tokens come first, and then the choice's.
    start: int  # The choice's tokens begin at this index.
    scores: Sequence[TokenScore] = ()  # There is one for each token of the choice.
    logprob: float = 0.0

    @property
    def own_tokens(self) -> list[int]:
        return self.tokens[self.start :]


@dataclass(frozen=True)
class ScoredChoices:
    """The scores of all the choices behind one prompt. Each list has one item for each choice."""

    likeliest_spellings: list[Spelling]
    logprobs: list[float]  # These are normalized over the choices.
    cached_tokens: int


class ChoiceScorer:
    """Scores and picks choices for all outputs of one request. A shared prompt is scored once."""

    def __init__(self, plan: Plan, engine: Engine, cpu_pools: CpuPools) -> None:
        self.choices = list(dict.fromkeys(plan.request.choices or ()))
        self._plan = plan
        self._engine = engine
        self._cpu_pools = cpu_pools
        self._scoring = asyncio.Lock()
        self._latest: tuple[list[int], ScoredChoices] | None = None

    async def score(self, prompt: Prompt) -> ScoredChoices:
        async with self._scoring:
            if self._latest is None or self._latest[0] != prompt.ids:
                self._latest = prompt.ids, await self._score(prompt)
            return self._latest[1]

    def pick(self, scored: ScoredChoices, output: int, seed: int) -> int:
        """Returns the index of the choice for the output numbered `output`.

        That is the likeliest choice, or with beams the next likeliest for each further output. It
        is a random draw only if the request itself sets a temperature.
        """
        request, bias = self._plan.request, self._plan.job.sampling.logit_bias
        logits = [
            logprob + sum(bias.get(token, 0) for token in spelling.own_tokens)
            for logprob, spelling in zip(scored.logprobs, scored.likeliest_spellings, strict=True)
        ]
        ranked = sorted(range(len(logits)), key=lambda choice: -logits[choice])
        if not request.temperature:
            return ranked[output if request.num_beams > 1 else 0]
        if request.top_k and request.top_k > 0:
            del ranked[request.top_k :]
        weights = [math.exp((logits[c] - logits[ranked[0]]) / request.temperature) for c in ranked]
        nucleus = sum(weights) * (1 if request.top_p is None else request.top_p)
        count = 1 + sum(total < nucleus for total in accumulate(weights[:-1]))
        weights = [weight * (weight >= (request.min_p or 0)) for weight in weights[:count]]
        return random.Random(seed).choices(ranked[:count], weights)[0]

    async def _score(self, prompt: Prompt) -> ScoredChoices:
        size = sum(SEAM_CHARACTERS + len(choice) for choice in self.choices)
        groups, jobs = await self._cpu_pools.run(size, lambda: self._prepare(prompt))
        results = await self._engine.run_all(jobs)
        scores = iter([[s for output in outputs for s in output.scores] for outputs in results])
        first_scored = jobs[0].score_from or 0
        for group in groups:
            _weigh(group, [next(scores) for _ in group], first_scored)

        by_choice: list[list[Spelling]] = [[] for _ in self.choices]
        for group in groups:
            for spelling in group:
                by_choice[spelling.choice].append(spelling)
        logprobs = [_log_sum(each.logprob for each in spellings) for spellings in by_choice]
        total = _log_sum(logprobs)
        return ScoredChoices(
            [max(spellings, key=lambda each: each.logprob) for spellings in by_choice],
            [logprob - total for logprob in logprobs],
            cached_tokens=min(outputs[0].cached_tokens for outputs in results),
        )

    def _prepare(self, prompt: Prompt) -> tuple[list[list[Spelling]], list[Job]]:
        """Returns the spellings in groups, and a scoring job for each spelling in the same order.

        A group is one spelling and all the longer ones that begin with it.
        """
        spellings = sorted(self._spellings(prompt), key=lambda each: each.tokens)
        # A choice may merge with the prompt's last token. All are scored from the same place.
        score_from = min(each.start for each in spellings)
        if not score_from:  # A first token has no logprob, so another must precede it.
            for each in spellings:
                each.tokens, each.start = [*self._end_token(), *each.tokens], each.start + 1
        groups: list[list[Spelling]] = []
        for each in spellings:
            if groups and each.tokens[: len(groups[-1][0].tokens)] == groups[-1][0].tokens:
                groups[-1].append(each)
            else:
                groups.append([each])
        scoring = replace(self._plan.job, max_new_tokens=0, score_from=score_from or 1)
        jobs = [
            replace(scoring, prompt=each.tokens + self._end_token() * (len(group) > 1))
            for group in groups
            for each in group
        ]
        check_scoring_size(jobs)
        return groups, jobs

    def _spellings(self, prompt: Prompt) -> Iterator[Spelling]:
        """Yields each choice as it is, and also behind a space where the model might write one."""
        codec, total = self._plan.prompter.codec, 0
        # A raw prompt or the beginning of an answer may end in a word, as in "The capital is".
        ends_in_text = prompt.text[-1:].strip() and prompt.ids[-1] not in codec.controls.values()
        for number, choice in enumerate(self.choices):
            # Even without a template, a choice is text and never a control token.
            name, text = f"choices[{number}]", codec.escape(choice)
            spaced = not choice[0].isspace() and (
                (ends_in_text and self._plan.continues_prompt) or self._hides_space(choice)
            )
            written: list[list[int]] = []
            for each in [text, f" {text}"] if spaced else [text]:
                start, tokens = continue_prompt(self._plan, prompt, each, name, total, spare=1)
                if tokens not in written:
                    written.append(tokens)
                    total += len(tokens)
                    yield Spelling(number, tokens, start)

    def _hides_space(self, choice: str) -> bool:
        """SentencePiece marks a word's beginning with a space that no reply shows."""
        codec, first = self._plan.prompter.codec, choice[0]
        return codec.tokenizer.decode(codec.encode(f" {first}", continues=True)) == first

    def _end_token(self) -> list[int]:
        """Returns the token that ends an answer, or the first token of the marker that does."""
        prompter = self._plan.prompter
        if markers := prompter.format.stop_words:
            return prompter.codec.encode(markers[0], continues=True)[:1]
        return sorted(self._plan.end_ids)[:1] or prompter.codec.encode("\n", continues=True)[:1]


def _weigh(group: list[Spelling], scores: list[list[TokenScore]], first_scored: int) -> None:
    """Sets the logprob of each spelling in a group.

    The first is a prefix of all the others, as "spam" is of "spam and phishing", so it would always
    win. The group therefore divides the probability of that prefix by where the model would end its
    answer.
    """
    ended = [sum(score.logprob for score in each) for each in scores]
    begun = sum(score.logprob for score in scores[0][: len(group[0].tokens) - first_scored])
    total = _log_sum(ended)
    for spelling, logprob, own in zip(group, ended, scores, strict=True):
        spelling.logprob = begun + logprob - total
        spelling.scores = own[spelling.start - first_scored : len(spelling.tokens) - first_scored]


def _log_sum(logprobs: Iterable[float]) -> float:
    values = list(logprobs)
    peak = max(values)
    if not math.isfinite(peak):
        raise RequestError("internal", "the model gives a choice no probability at all")
    return peak + math.log(sum(math.exp(value - peak) for value in values))
