"""One output of a request: the model's turns, and the tool calls between them."""

import json
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace

from llmbus.concurrency import together
from llmbus.engine.jobs import Job
from llmbus.engine.thread import Engine
from llmbus.protocol.replies import Alternative, FinishReason, Generated, TokenLogprob, ToolResult
from llmbus.protocol.requests import FunctionCall, ToolCall, ToolOutcome
from llmbus.settings import Settings
from llmbus.text.codec import Tokenizer
from llmbus.text.dialects import MAX_CALLS, Call
from llmbus.text.reader import TurnReader
from llmbus.text.tool_prompts import NO_SUCH_TOOL
from llmbus.tools.pool import ToolPool
from llmbus.worker.plan import Plan, derive_seed
from llmbus.worker.progress import Progress, Step, ToolRound


class Completion:
    def __init__(
        self,
        plan: Plan,
        index: int,
        progress: Progress,
        engine: Engine,
        tools: ToolPool,
        settings: Settings,
    ) -> None:
        self._plan = plan
        self._index = index
        self._progress = progress
        self._engine = engine
        self._tools = tools
        self._settings = settings
        self._codec = plan.prompter.codec
        self._dialect = plan.prompter.dialect if plan.plugins or plan.callers_tools else None
        self._tokens = list(plan.prompt.ids)
        self._transcript = plan.prompt.text
        self._reader: TurnReader | None = None
        self._end_marker = ""
        self._result = Generated(text="", finish_reason="cancelled")
        self.generated = 0
        self.cached: int | None = None

    @property
    def result(self) -> Generated:
        """Before `run` has ended, it is what there is so far."""
        self._result.text = self._progress.text(self._index)
        return self._result

    @property
    def history(self) -> str:
        written = self._reader.written if self._reader else ""
        return self._transcript + written + self._plan.prompter.format.closing(self._end_marker)

    async def run(self) -> None:
        for round_ in range(self._settings.max_tool_rounds + 1):
            forced = self._plan.forced_call and round_ == 0
            reader = self._begin_turn(forced=forced)
            finish = await self._read_turn(reader, self._steps(self._job(round_)))
            if reader.calls is None or finish == "length":
                return self._end(finish)

            ending = self._plan.prompter.dialect.forced[1] if forced else ""
            calls, unreadable = self._parse(reader.calls + ending)
            closer = self._plan.prompter.dialect.closer
            awaits_results = closer is not None and closer in (reader.stop_word, self._end_marker)
            if not (calls or unreadable or awaits_results):
                return self._end("stop")
            self._append(ending)
            theirs = [call for call in calls if call.name in self._plan.callers_tools]
            ours = [call for call in calls if call.name not in self._plan.callers_tools]
            if round_ == self._settings.max_tool_rounds and not theirs:
                break
            outcomes = await self._call(ours)
            if theirs:
                self._result.tool_calls = [self._tool_call(*pair) for pair in enumerate(theirs)]
                return self._end("tool_calls")
            if unreadable:
                ours, outcomes = [Call("unknown", {})], [ToolOutcome(error=unreadable)]
            self._append_results(ours, outcomes, closed=awaits_results)
        return self._end("length")

    async def adopt(self, tokens: list[int], *, stopped: bool, beam_score: float) -> None:
        """Takes the tokens that beam search found as this output."""

        async def steps() -> AsyncGenerator[Step]:
            yield Step(self._index, tokens, 0, "stop" if stopped else "length")

        self._result.beam_score = beam_score
        self._end(await self._read_turn(self._begin_turn(forced=False), steps()))

    def _begin_turn(self, *, forced: bool) -> TurnReader:
        opened = self._plan.prompter.dialect.forced[0] if forced else None
        self._append(opened or "")
        self._end_marker = ""
        context = self._tokens if self._plan.continues_prompt else []
        self._reader = TurnReader(
            self._codec, context, self._plan.stop_words, self._dialect, opened=opened
        )
        return self._reader

    def _job(self, round_: int) -> Job:
        job = self._plan.job
        seed = derive_seed(job.sampling.seed, self._index) if self._index else job.sampling.seed
        room = min(job.max_new_tokens - self.generated, self._plan.context - len(self._tokens))
        return replace(
            job,
            prompt=tuple(self._tokens),
            max_new_tokens=room,
            sampling=replace(job.sampling, seed=seed),
            constraint=None if round_ else job.constraint,
        )

    async def _steps(self, job: Job) -> AsyncGenerator[Step]:
        """First the steps that an earlier worker recorded, then new ones."""
        earlier: list[int] = []
        while step := self._progress.replay(self._index, Step):
            earlier += step.tokens
            yield step
        if job.max_new_tokens <= len(earlier):
            return
        job = replace(job, generated=earlier, max_new_tokens=job.max_new_tokens - len(earlier))
        async with aclosing(self._engine.run(job)) as outputs:
            async for output in outputs:
                self._progress.first_token_at = self._progress.first_token_at or time.monotonic()
                scores = [(score.logprob, list(score.alternatives)) for score in output.scores]
                step = Step(
                    self._index, list(output.tokens), output.cached_tokens, output.finish, scores
                )
                self._progress.record(step)
                yield step

    async def _read_turn(self, reader: TurnReader, steps: AsyncGenerator[Step]) -> FinishReason:
        finish: FinishReason = "length"
        async with aclosing(steps):
            async for step in steps:
                self.cached = step.cached_tokens if self.cached is None else self.cached
                if self._read_step(reader, step) or step.finish:
                    finish = "stop" if reader.stop_word else step.finish or "stop"
                    break
        self._progress.emit(self._index, reader.flush())
        return finish

    def _read_step(self, reader: TurnReader, step: Step) -> bool:
        """Whether the turn ended within it."""
        tokenizer = self._codec.tokenizer
        for position, token in enumerate(step.tokens):
            self.generated += 1
            if token in self._plan.job.stop_ids:
                self._end_marker = tokenizer.decode([token])
                return True
            self._tokens.append(token)
            if step.scores:
                self._result.logprobs = self._result.logprobs or []
                self._result.logprobs += describe_scores(
                    tokenizer, [token], [step.scores[position]]
                )
            if token not in self._plan.end_ids:
                self._progress.emit(self._index, reader.push(token))
            if reader.stop_word:
                return True
        return False

    def _end(self, finish: FinishReason) -> None:
        if self._settings.keep_stop_words:
            stop_word = self._reader.stop_word if self._reader else None
            self._progress.emit(self._index, stop_word or self._end_marker)
        self._result.finish_reason = finish

    def _append(self, text: str) -> None:
        """Adds text of our own after what the model has written."""
        if self._reader:
            self._transcript += self._reader.written
            self._reader = None
        if text:
            self._transcript += text
            self._tokens += self._codec.encode(text, continues=True)

    def _parse(self, written: str) -> tuple[list[Call], str | None]:
        """The calls; or none, and what is wrong with them."""
        try:
            calls, prose = self._plan.prompter.dialect.parse(written)
        except ValueError as error:
            return [], str(error)
        if len(calls) > MAX_CALLS:
            return [], f"make at most {MAX_CALLS} calls at once"
        if not calls:  # prose after a real call is only the model's guess at the result
            self._progress.emit(self._index, prose)
        return calls, None

    async def _call(self, calls: Sequence[Call]) -> list[ToolOutcome]:
        async def outcome(call: Call) -> ToolOutcome:
            if call.name not in self._plan.plugins:
                offered = ", ".join(sorted(self._plan.plugins | self._plan.callers_tools))
                return ToolOutcome(error=f"{NO_SUCH_TOOL}; there are {offered}")
            return await self._tools.call(call.name, call.arguments)

        done = self._progress.replay(self._index, ToolRound)
        if done is None:
            done = ToolRound(self._index, await together([outcome(call) for call in calls]))
            self._progress.record(done)
        if calls:
            self._result.tool_results = (self._result.tool_results or []) + [
                ToolResult(call.name, call.arguments, result.text)
                for call, result in zip(calls, done.outcomes, strict=True)
            ]
        return done.outcomes

    def _append_results(
        self, calls: Sequence[Call], outcomes: Sequence[ToolOutcome], *, closed: bool
    ) -> None:
        turn = self._plan.request.turns + 1
        results = self._plan.prompter.tool_prompts.results(calls, outcomes, turn)
        self._append((self._end_marker if closed else "") + results)
        self._end_marker = ""

    def _tool_call(self, number: int, call: Call) -> ToolCall:
        # Nine letters and digits, which is all that Mistral's templates accept.
        place = f"{self._index}/{len(self._tokens)}/{number}"
        call_id = f"{derive_seed(self._plan.job.sampling.seed, place):014x}"[:9]
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return ToolCall(id=call_id, function=FunctionCall(call.name, arguments))


def describe_scores(
    tokenizer: Tokenizer,
    tokens: Iterable[int],
    scores: Iterable[tuple[float, Sequence[tuple[int, float]]]],
) -> list[TokenLogprob]:
    def spell(token: int) -> str:
        # Behind another token, or some tokenizers would drop its leading space.
        return tokenizer.decode([anchor, token]).removeprefix(before)

    anchor = min(tokenizer.eos_ids, default=0)
    before = tokenizer.decode([anchor])
    return [
        TokenLogprob(spell(token), token, logprob, [Alternative(spell(i), i, p) for i, p in others])
        for token, (logprob, others) in zip(tokens, scores, strict=True)
    ]
