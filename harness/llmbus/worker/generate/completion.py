"""One output of a request: the model's turns, and the tool calls between them.

`tasks.py` makes a `Completion` for each of a request's `n` samples or beams.
"""

import json
import math
import string
from collections.abc import Sequence

from llmbus.concurrency import together
from llmbus.engine.model_thread import Engine
from llmbus.protocol import Message
from llmbus.protocol.replies import FinishReason, Generated, ToolResult
from llmbus.protocol.requests import NO_SUCH_TOOL, FunctionCall, ToolCall, ToolOutcome
from llmbus.settings import TextSettings
from llmbus.text.compat.moss import END_OF_COMMANDS
from llmbus.text.dialects.dialect import Call
from llmbus.text.reasoning import ThinkingPlace
from llmbus.tools.pool import ToolPool
from llmbus.worker.generate.choices import ChoiceScorer
from llmbus.worker.generate.plan import Plan, derive_seed
from llmbus.worker.generate.progress import Progress, ToolRoundRecord
from llmbus.worker.generate.turns import Turns

_ID_CHARACTERS = string.ascii_letters + string.digits


class Completion:
    """Runs the tool loop of one output, and gathers its result and its `history`."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        progress: Progress,
        engine: Engine,
        scorer: ChoiceScorer,
        tools: ToolPool,
        settings: TextSettings,
    ) -> None:
        self._plan = plan
        self._index = index
        self._progress = progress
        self._choices = scorer.choices
        self._tools = tools
        self._settings = settings
        self._rounds: list[Message] = []  # These are the earlier turns and their tool results.
        self._result = Generated(text="", finish_reason="cancelled")
        self.turns = Turns(plan, index, progress, engine, scorer)

    @property
    def result(self) -> Generated:
        """Returns the output. Until `run` has ended, it holds what has been generated so far."""
        self._result.text = self._progress.text(self._index)
        self._result.reasoning = self._progress.text(self._index, "reasoning") or None
        self._result.logprobs = self.turns.logprobs or None
        return self._result

    @property
    def history(self) -> str:
        """Returns the conversation with this output added, for the reply's `history`.

        The turn is written as the chat template writes a past turn if that is possible, and
        otherwise just as the model wrote it.
        """
        prompter, latest = self._plan.prompter, self.turns.latest
        has_a_form = not (self._rounds and prompter.calling.is_described) and not latest.calls
        if has_a_form and self._settings.reasoning == "separate":
            turn = [
                *self._rounds,
                Message("assistant", "".join(latest.texts), reasoning_content=""),
            ]
            if past := prompter.as_past_turn(self._plan.prompt, turn):
                return past
        return self.turns.text + prompter.format.closing(latest.end_token)

    async def run(self) -> None:
        """Takes turns until the model answers, calls a tool of the caller's, or reaches a limit."""
        plan, place = self._plan, self._plan.prompt.place
        for round_ in range(self._settings.max_tool_rounds + 1):
            turn = await self.turns.take(place, None if round_ else plan.forced_call)
            awaits_results = END_OF_COMMANDS in (turn.stop_word, turn.end_token)
            awaits_results &= bool(plan.rules.dialect and plan.rules.dialect.closers)
            if turn.finish == "length" or not (turn.calls or turn.bad_call or awaits_results):
                return self._end(turn.finish)

            theirs = [call for call in turn.calls if call.name in plan.callers_tools]
            ours = [call for call in turn.calls if call.name not in plan.callers_tools]
            if round_ == self._settings.max_tool_rounds and not theirs:
                break
            outcomes = await self._call(ours)
            if theirs:
                self._result.tool_calls = [self._tool_call(*pair) for pair in enumerate(theirs)]
                return self._end("tool_calls")
            # The release that wrote the journal may have failed to read a call that we can read.
            if turn.bad_call or len(outcomes) != len(ours):
                problem = turn.bad_call or "the call could not be read"
                ours, outcomes = [Call("unknown", {})], [ToolOutcome(error=problem)]
            self.turns.transcript.append(turn.end_token if awaits_results else "")
            place = self._append_results(ours, outcomes)
        return self._end("length")

    async def adopt(self, tokens: list[int], *, stopped: bool, beam_score: float) -> None:
        """Takes the tokens that beam search found as this output."""
        self._result.beam_score = beam_score
        self._end((await self.turns.adopt(tokens, stopped=stopped)).finish)

    def _end(self, finish: FinishReason) -> None:
        latest = self.turns.latest
        if finish == "stop" and latest.stop_word in self._plan.request.stop_words:
            self._result.stop_word = latest.stop_word
        if self._settings.keep_stop_words:
            self._progress.emit(self._index, latest.stop_word or latest.end_token)
        if decision := latest.decision:
            shares = map(math.exp, decision.logprobs)
            self._result.probabilities = dict(zip(self._choices, shares, strict=True))
            if self._plan.request.num_beams > 1:
                self._result.beam_score = decision.logprobs[decision.choice]
        self._result.finish_reason = finish
        self._result.context_full = finish == "length" and self.turns.is_context_full

    async def _call(self, calls: Sequence[Call]) -> list[ToolOutcome]:
        """Runs the plugins, unless the journal already holds this round's outcomes."""

        async def outcome(call: Call) -> ToolOutcome:
            if call.name not in self._plan.plugins:
                offered = ", ".join(sorted(self._plan.plugins | self._plan.callers_tools))
                return ToolOutcome(error=f"{NO_SUCH_TOOL}; there are {offered}")
            return await self._tools.call(call.name, call.arguments)

        done = self._progress.replay(self._index, ToolRoundRecord)
        if done is None:
            done = ToolRoundRecord(self._index, await together([outcome(call) for call in calls]))
            self._progress.record(done)
        if calls and len(calls) == len(done.outcomes):
            self._result.tool_results = (self._result.tool_results or []) + [
                ToolResult(call.name, call.arguments, result.text)
                for call, result in zip(calls, done.outcomes, strict=True)
            ]
        return done.outcomes

    def _append_results(
        self, calls: Sequence[Call], outcomes: Sequence[ToolOutcome]
    ) -> ThinkingPlace:
        """Writes the tool results into the transcript. Returns where that leaves the model."""
        plan, prompter = self._plan, self._plan.prompter
        tools = prompter.tools(plan.functions)
        results = prompter.tool_prompts.results(calls, outcomes, tools, plan.request.turns + 1)
        made = [self._tool_call(*pair) for pair in enumerate(calls)]
        self._rounds.append(Message("assistant", "".join(self.turns.latest.texts), made))
        self._rounds += [Message("tool", outcome.text) for outcome in outcomes]
        self.turns.append_results(results)
        return plan.rules.thinking.place(results) if plan.rules.thinking else ThinkingPlace.BEFORE

    def _tool_call(self, number: int, call: Call) -> ToolCall:
        # An id is nine letters and digits, which is all that Mistral's templates accept. It is
        # derived and not drawn, so that a worker that takes over gives the same one.
        drawn = derive_seed(self._index, f"{self._plan.salt}/{len(self._rounds)}/{number}")
        call_id = "".join(_ID_CHARACTERS[drawn // 62**place % 62] for place in range(9))
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return ToolCall(id=call_id, function=FunctionCall(call.name, arguments))
