"""One turn of the model: its thinking, and then an answer or tool calls.

A constraint applies to only one part of a turn. So the model writes freely until it begins that
part. What it wrote of the part is taken back, and a second job writes it again under the
constraint. All of that follows from the tokens alone, so a takeover replays it from the journal.
`completion.py` takes one turn for each round of tool calls.
"""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from llmbus.engine.jobs import Constraint, Job
from llmbus.engine.model_thread import Engine
from llmbus.protocol.replies import FinishReason, TokenLogprob, Usage
from llmbus.text.dialects.dialect import Call
from llmbus.text.output_parser import (
    BadCall,
    Event,
    OutputParser,
    ParserRules,
    Phase,
    Reasoning,
    Text,
    joined,
)
from llmbus.text.reasoning import ENOUGH_AFTER_RESULTS, ENOUGH_THOUGHT, ThinkingPlace
from llmbus.text.transcript import Transcript
from llmbus.text.truncation import Prompt
from llmbus.worker.generate.choices import ChoiceScorer
from llmbus.worker.generate.plan import Plan, derive_seed
from llmbus.worker.generate.progress import ChoiceRecord, Kind, Progress, StepRecord
from llmbus.worker.generate.scoring import describe_scores

Steps = AsyncGenerator[StepRecord]


class _TurnState(Enum):
    """What `Turns.take` does next. A turn can begin in any state but DONE.

    FREE <--> CLOSE_THINKING, and from either of them to CALLS or ANSWER.
    FREE, CALLS and ANSWER lead to DONE.
    """

    FREE = auto()  # The model writes without a constraint.
    CLOSE_THINKING = auto()  # We write the marker that ends the model's thinking.
    CALLS = auto()  # The model writes tool calls under their grammar.
    ANSWER = auto()  # The model answers under the request's constraint, or a choice is picked.
    DONE = auto()


@dataclass
class Turn:
    """What the model wrote in one turn, and how the turn ended."""

    finish: FinishReason = "length"
    texts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    bad_call: str | None = None
    stop_word: str | None = None
    end_token: str = ""
    decision: ChoiceRecord | None = None
    is_thought_cut: bool = False
    was_thinking_closed: bool = False  # We have written the closing marker for the model.


class Turns:
    """Runs the turns of one output, and streams their text and reasoning as it comes."""

    def __init__(
        self, plan: Plan, index: int, progress: Progress, engine: Engine, scorer: ChoiceScorer
    ) -> None:
        self._plan = plan
        self._index = index
        self._progress = progress
        self._engine = engine
        self._scorer = scorer
        self._tokenizer = plan.prompter.codec.tokenizer
        self._parser: OutputParser | None = None
        self._has_thought = False
        self._scores_sent = 0
        self._gap = ""  # This goes between the reasoning of two turns.
        self._unsent = ""  # This waits for the first step, whose counts the first chunk carries.
        self.transcript = Transcript(
            plan.prompter.codec, plan.prompt, continues_prompt=plan.continues_prompt
        )
        self.latest = Turn()
        self.follows_results = plan.request.ends_with_results
        self.logprobs: list[TokenLogprob] = []
        self.generated = self.reasoning_tokens = 0
        self.cached: int | None = None

    @property
    def text(self) -> str:
        """Returns the text of the prompt and of all that has followed it."""
        return self.transcript.text(self._parser.length if self._parser else 0)

    async def take(self, place: ThinkingPlace, forced: Constraint | None = None) -> Turn:
        """Runs one turn from `place`. With `forced`, the turn must be a call in that grammar."""
        self.latest = Turn()
        place = await self._open_thinking(place)
        state, reseed = self._state_at(place, forced), False
        while state is not _TurnState.DONE:
            match state:
                case _TurnState.FREE:
                    state, reseed = await self._write_freely(place, forced), True
                case _TurnState.CLOSE_THINKING:
                    place = self._close_thinking()
                    state = self._state_at(place, forced)
                case _TurnState.CALLS:
                    await self._write_calls(forced or self._plan.strict_calls, reseed=reseed)
                    state = _TurnState.DONE
                case _TurnState.ANSWER:
                    await self._write_answer(place, reseed=reseed)
                    state = _TurnState.DONE
        return self.latest

    async def adopt(self, tokens: list[int], *, stopped: bool) -> Turn:
        """Takes the tokens that beam search found as the turn."""

        async def steps() -> Steps:
            yield StepRecord(self._index, tokens, 0, "stop" if stopped else "length")

        await self._parse(OutputParser(replace(self._plan.rules, thinking=None)), steps())
        return self.latest

    def append_results(self, results: str) -> None:
        """Ends a round with the text of its results, which the next turn follows."""
        self.transcript.append(results)
        self.latest, self.follows_results = Turn(), True

    @property
    def is_context_full(self) -> bool:
        return len(self.transcript.tokens) >= self._plan.context

    def _note_cached(self, step: StepRecord) -> None:
        """Keeps the count of cached tokens from the first step, which is that of the prompt."""
        if self.cached is None:
            prompt_tokens, images = len(self._plan.prompt.ids), self._plan.prompt.image_tokens
            self.cached = min(step.cached_tokens, prompt_tokens)
            self._progress.prompt_usage = Usage(prompt_tokens, 0, self.cached, image_tokens=images)

    def _has_thought_enough(self) -> bool:
        budget = self._plan.reasoning_budget
        return budget is not None and self.reasoning_tokens >= budget

    def _required_state(self, forced: Constraint | None) -> _TurnState | None:
        """Returns the state that replaces a free answer, or None if the model may answer freely."""
        if forced:
            return _TurnState.CALLS
        return _TurnState.ANSWER if self._plan.request.has_fixed_form else None

    def _state_at(self, place: ThinkingPlace, forced: Constraint | None) -> _TurnState:
        """Returns the state for a model at `place`. FREE is skipped if it could add nothing."""
        rules = self._plan.rules
        if place is ThinkingPlace.INSIDE and self._has_thought_enough():
            return _TurnState.CLOSE_THINKING
        may_think = rules.thinking and place in (ThinkingPlace.BEFORE, ThinkingPlace.INSIDE)
        may_call = rules.dialect and not forced
        if may_think or may_call:
            return _TurnState.FREE
        return self._required_state(forced) or _TurnState.FREE

    async def _write_freely(self, place: ThinkingPlace, forced: Constraint | None) -> _TurnState:
        """Generates until the model stops or begins a constrained part. Returns the next state."""
        required, turn = self._required_state(forced), self.latest
        pause_at = [Phase.ANSWER] if required else []
        if forced or self._plan.strict_calls:
            pause_at.append(Phase.CALLS)
        parser = OutputParser(replace(self._plan.rules, pause_at=pause_at), place)
        thought_before = self.reasoning_tokens
        await self._parse(parser, self._steps(self._job(None)), place)

        if parser.phase is Phase.REASONING:
            # A turn that ends in its thinking would have no answer, so it gets one more chance.
            may_go_on = required or not (self._plan.rules.inline or turn.was_thinking_closed)
            ended_too_early = may_go_on and turn.end_token
            ran_out_of_budget = turn.finish == "stop" and not (turn.end_token or turn.stop_word)
            turn.is_thought_cut = ran_out_of_budget and self.reasoning_tokens > thought_before
            if ended_too_early or ran_out_of_budget:
                turn.was_thinking_closed = True
                return _TurnState.CLOSE_THINKING
        if parser.paused is Phase.CALLS:
            return _TurnState.CALLS
        return required if required and parser.paused else _TurnState.DONE

    async def _open_thinking(self, place: ThinkingPlace) -> ThinkingPlace:
        """Writes the opening marker if an effort was asked for. A model may skip it otherwise."""
        thinking, is_wanted = self._plan.rules.thinking, self._plan.opens_thinking
        if not (thinking and is_wanted and place is ThinkingPlace.BEFORE):
            return place
        if self._has_thought_enough():
            return place
        self.transcript.append(thinking.open)
        # The usual white space keeps the block from being empty. But a model may have learnt a
        # manner of thinking that begins without it, as SmolLM3 has for tools.
        is_bare = not thinking.after_open or await self._would_write_a_word()
        space = "" if is_bare else thinking.after_open
        self.transcript.append(space)
        self._unsent = thinking.open + space if self._plan.rules.inline else ""
        return ThinkingPlace.INSIDE

    async def _would_write_a_word(self) -> bool:
        """Draws the next token without keeping it. The next job makes the same draw again."""
        job = self._job(None)
        job = replace(job, max_new_tokens=min(1, job.max_new_tokens))
        async with aclosing(self._steps(job)) as steps:
            if not (step := await anext(steps, None)):
                return False
        self._note_cached(step)
        return self._tokenizer.decode(step.tokens)[:1].isalpha()

    def _close_thinking(self) -> ThinkingPlace:
        """Writes the closing marker, and also the answer's label unless a call may follow."""
        rules = self._plan.rules
        thinking = rules.thinking
        assert thinking is not None
        ending = thinking.ending + ("" if rules.dialect else thinking.text_before_answer(""))
        last_words = ENOUGH_AFTER_RESULTS if self.follows_results else ENOUGH_THOUGHT
        self.transcript.append((last_words if self.latest.is_thought_cut else "") + ending)
        if rules.inline and self.generated:
            self._pass_on([Text(ending)])
        return ThinkingPlace.AFTER

    async def _write_calls(self, constraint: Constraint | None, *, reseed: bool) -> None:
        """Writes the opening marker of a call, and has the model go on under `constraint`."""
        rules = self._plan.rules
        assert rules.dialect is not None
        closing = rules.thinking.text_before_call(self.text) if rules.thinking else ""
        lead, prompted = rules.dialect.lead, rules.dialect.prompted
        unwritten = lead.removeprefix(prompted) if self.text.endswith(prompted) else lead
        self.transcript.append(closing + unwritten)
        parser = OutputParser(rules, opened=lead)
        await self._parse(parser, self._steps(self._job(constraint, reseed=reseed)))

    async def _write_answer(self, place: ThinkingPlace, *, reseed: bool) -> None:
        """Has the model answer under the request's constraint, or picks one of its choices."""
        rules, constraint = self._plan.rules, self._plan.job.constraint
        if rules.thinking and place is not ThinkingPlace.ANSWERING:
            self.transcript.append(rules.thinking.text_before_answer(self.text))
        job = self._job(constraint, reseed=reseed)
        if constraint:
            parser = OutputParser(
                ParserRules(rules.stop_words)
            )  # All that the constraint allows is text, even if it looks like markup.
            await self._parse(parser, self._steps(job))
        elif job.max_new_tokens > 0:
            await self._choose(job.sampling.seed)
        else:
            self.latest.finish = "length"

    async def _choose(self, seed: int) -> None:
        """Answers with one whole choice, which is never truncated."""
        step = self._progress.replay(self._index, StepRecord)
        decision = self._progress.replay(self._index, ChoiceRecord)
        if not (step and decision):
            step, decision = await self._decide(seed)
        text, turn = self._scorer.choices[decision.choice], self.latest
        self._note_cached(step)
        self.generated += len(step.tokens)
        if step.scores:
            self.logprobs += describe_scores(self._tokenizer, step.tokens, step.scores)
        self.transcript.append(self._plan.prompter.codec.escape(text))
        self._pass_on([Text(text)])
        turn.finish, turn.end_token, turn.decision = "stop", "", decision

    async def _decide(self, seed: int) -> tuple[StepRecord, ChoiceRecord]:
        """Scores the choices, picks one, and records it in the journal."""
        scored = await self._scorer.score(Prompt(self.text, list(self.transcript.tokens)))
        self._progress.first_token_at = self._progress.first_token_at or time.monotonic()
        choice = self._scorer.pick(scored, self._index, seed)
        spelling = scored.likeliest_spellings[choice]
        step = StepRecord(self._index, spelling.own_tokens, scored.cached_tokens, "stop")
        if self._plan.request.logprobs is not None:
            step.scores = [(each.logprob, list(each.alternatives)) for each in spelling.scores]
        decision = ChoiceRecord(self._index, choice, scored.logprobs)
        self._progress.record(step)
        self._progress.record(decision)
        return step, decision

    def _job(self, constraint: Constraint | None, *, reseed: bool = False) -> Job:
        """Returns a job that continues the transcript.

        `reseed` is for one that follows free text.
        """
        job, tokens = self._plan.job, self.transcript.tokens
        seed = derive_seed(job.sampling.seed, self._index) if self._index else job.sampling.seed
        # A draw depends only on the seed and the position, and the draw at this position has
        # already been seen and rejected.
        if reseed:
            seed = derive_seed(seed, "again")
        return replace(
            job,
            prompt=tuple(tokens),
            max_new_tokens=min(
                job.max_new_tokens - self.generated, self._plan.context - len(tokens)
            ),
            sampling=job.sampling
            if seed == job.sampling.seed
            else replace(job.sampling, seed=seed),
            constraint=constraint,
        )

    async def _steps(self, job: Job) -> Steps:
        """Yields the steps that an earlier worker recorded, and then new ones from the engine."""
        earlier: list[int] = []
        while step := self._progress.replay(self._index, StepRecord):
            earlier += step.tokens
            yield step
        if job.max_new_tokens <= len(earlier):
            return
        if earlier:
            job = replace(job, generated=earlier, max_new_tokens=job.max_new_tokens - len(earlier))
        async with aclosing(self._engine.run(job)) as outputs:
            async for output in outputs:
                self._progress.first_token_at = self._progress.first_token_at or time.monotonic()
                scores = [(score.logprob, list(score.alternatives)) for score in output.scores]
                step = StepRecord(
                    self._index, list(output.tokens), output.cached_tokens, output.finish, scores
                )
                self._progress.record(step)
                yield step

    async def _parse(
        self, parser: OutputParser, steps: Steps, place: ThinkingPlace = ThinkingPlace.ANSWERING
    ) -> None:
        """Feeds one job's tokens to `parser`, until the job ends or the parser is done.

        If the parser paused at a constrained part, the tokens of that part are taken back.
        """
        turn, self._parser = self.latest, parser
        turn.finish, turn.end_token = "length", ""
        self._gap = "\n\n" if self._has_thought else ""
        first = self._plan.prompter.is_chat and place is ThinkingPlace.BEFORE
        async with aclosing(steps):
            async for step in steps:
                self._note_cached(step)
                if self._unsent:
                    self._pass_on([Text(self._unsent)])
                    self._unsent = ""
                if self._parse_step(parser, step, first=first):
                    turn.finish = "stop"
                    break
                if step.finish:
                    turn.finish = step.finish
                    break
                first = False
        self._pass_on(parser.finish(whole=turn.finish == "stop"))
        turn.stop_word, self._parser = parser.stop_word, None
        if turn.stop_word:
            turn.finish = "stop"
        if parser.paused:
            gone = self.transcript.cut(parser.kept)
            self.generated -= gone + bool(turn.end_token)
            del self.logprobs[max(0, len(self.logprobs) - gone) :]
            self._scores_sent = min(self._scores_sent, len(self.logprobs))
        else:
            self.transcript.end_segment(parser.length)

    def _parse_step(self, parser: OutputParser, step: StepRecord, *, first: bool) -> bool:
        """Feeds one step's tokens to `parser`. Returns whether the job should stop here."""
        job, push, events, stops = self._plan.job, self.transcript.push, list[Event](), False
        for position, token in enumerate(step.tokens):
            self.generated += 1
            if stops := token in job.stop_ids:
                self.latest.end_token = self._tokenizer.decode([token])
                break
            self.reasoning_tokens += parser.phase is Phase.REASONING
            piece = push(token, silent=token in self._plan.end_ids)
            if first and not position and self.transcript.begins_a_word(token, piece):
                piece, parser.length = piece[1:], 1
            events += parser.feed(piece, token)
            if step.scores:  # A chunk has the scores of its own tokens, so these are not joined.
                self.logprobs += describe_scores(self._tokenizer, [token], [step.scores[position]])
                self._pass_on(events)
                events = []
            is_thinking = parser.phase is Phase.REASONING
            if stops := parser.done or (is_thinking and self._has_thought_enough()):
                break
        self._pass_on(joined(events))
        return stops

    def _pass_on(self, events: list[Event]) -> None:
        """Adds the parser's events to the latest turn, and streams their text."""
        for event in events:
            match event:
                case Text(text):
                    self.latest.texts.append(text)
                    self._emit(text, "text")
                case Reasoning(text):
                    self._emit(self._gap + text, "reasoning")
                    self._gap, self._has_thought = "", True
                case BadCall(problem):
                    self.latest.bad_call = problem
                case Call():
                    self.latest.calls.append(event)

    def _emit(self, text: str, kind: Kind) -> None:
        if text:
            self._progress.emit(self._index, text, kind, self.logprobs[self._scores_sent :])
            self._scores_sent = len(self.logprobs)
