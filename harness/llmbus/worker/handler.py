"""One request from start to end. Whatever happens, it gets exactly one final message."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec

from llmbus.backends.interface import Model
from llmbus.concurrency import together
from llmbus.engine.thread import Engine
from llmbus.lanes import Lanes
from llmbus.protocol import Reply, Request, RequestError, requests
from llmbus.protocol.replies import Failure, Usage
from llmbus.settings import Settings
from llmbus.text.prompters import Prompters
from llmbus.tools.pool import ToolPool
from llmbus.transport.delivery import Delivery, address
from llmbus.worker import beams, scoring
from llmbus.worker.completion import Completion
from llmbus.worker.monitoring import Monitor
from llmbus.worker.plan import Plan, Planner
from llmbus.worker.progress import Progress, check_logprobs

log = logging.getLogger(__name__)


@dataclass
class _Work:
    """What an interrupted request leaves behind for its reply."""

    delivery: Delivery
    progress: Progress
    plan: Plan | None = None
    completions: list[Completion] = field(default_factory=list)


class Handler:
    def __init__(
        self,
        settings: Settings,
        model: Model,
        prompters: Prompters,
        engine: Engine,
        tools: ToolPool,
        monitor: Monitor,
        fingerprint: str,
    ) -> None:
        self._settings = settings
        self._model = model
        self._engine = engine
        self._tools = tools
        self._monitor = monitor
        self._prompters = prompters
        self._fingerprint = fingerprint
        self._lanes = Lanes()
        self._planner = Planner(settings, model, prompters, tools.plugins, self._lanes)

    async def close(self) -> None:
        await self._planner.close()

    async def serve(self, delivery: Delivery) -> None:
        work, began = _Work(delivery, Progress(delivery)), time.monotonic()
        request = delivery.incoming.request
        with self._monitor.running():
            try:
                reply = await self._answer_in_time(work)
            except RequestError as error:
                error.__traceback__ = None  # the delivery may hold the error, and so itself
                reply = Reply(text="", error=Failure(error.code, error.message))
            except Exception as error:
                log.exception("request %r failed", request.id)
                problem = f"the worker failed on this request ({type(error).__name__}); see its log"
                reply = Reply(text="", error=Failure("internal", problem))

        address(delivery.incoming, reply, work.plan.warnings if work.plan else ())
        reply.model = self._settings.model_name
        if self._settings.no_history:
            reply.history = reply.turns = None
        sent = delivery.finish(reply)
        self._monitor.finished(delivery, sent, began, work.progress.first_token_at)

    async def _answer_in_time(self, work: _Work) -> Reply:
        delivery = work.delivery
        if delivery.incoming.error:
            raise delivery.incoming.error
        try:
            async with _until_interrupted(delivery):
                return await self._answer(work)
        except TimeoutError:
            if delivery.failure:
                raise delivery.failure from None
            if not delivery.interrupted:
                seconds = delivery.incoming.request.timeout
                raise RequestError("timeout", f"no reply within its {seconds:g} s") from None
        if work.plan and work.completions:
            reply = await self._reply(work.plan, work.completions)
            reply.finish_reason = "cancelled"
            return reply
        return Reply(text=work.progress.text(0), finish_reason="cancelled", usage=Usage(0, 0, 0))

    async def _answer(self, work: _Work) -> Reply:
        request, size = work.delivery.incoming.request, work.delivery.incoming.size
        if request.op == "info":
            return Reply(text="", finish_reason="stop", info=self.info())
        if request.op == "tokenize":
            prompt = await self._planner.whole_prompt(request, size)
            work.progress.emit(0, prompt.text)
            ids = prompt.ids
            return Reply(text=prompt.text, finish_reason="stop", tokens=ids, count=len(ids))
        if reply := self._without_model(request):
            work.progress.emit(0, reply.text)
            return reply

        adapter = await self._model.adapters.get(request.adapter)
        digest = adapter.digest if adapter else None
        work.progress.resume(self._fingerprint, digest, self._model.tokenizer.size)
        plan = await self._planner.plan(work.delivery, adapter, work.progress.in_format_1)
        work.plan = plan
        if request.is_scoring:
            return await self._score(plan, size)
        if request.ignore_eos and request.logprobs is not None:  # its length is known already
            tokens = min(plan.job.max_new_tokens, plan.context - len(plan.prompt.ids))
            check_logprobs(request.n * tokens * (1 + request.logprobs))

        def completion(index: int) -> Completion:
            return Completion(plan, index, work.progress, self._engine, self._tools, self._settings)

        if request.num_beams > 1:
            found = await beams.search(plan, self._engine)
            for index, beam in enumerate(found[: request.n if request.n > 1 else None]):
                work.completions.append(completion(index))
                await work.completions[-1].adopt(
                    beam.tokens, stopped=beam.stopped, beam_score=beam.score
                )
        else:
            work.completions = [completion(index) for index in range(request.n)]
            await together([each.run() for each in work.completions])
        return await self._reply(plan, work.completions)

    async def _score(self, plan: Plan, size: int) -> Reply:
        size += 1024 * len(plan.request.score or ())
        jobs = await self._lanes.run(size, lambda: scoring.scoring_jobs(plan))
        results = await self._engine.run_all(jobs)
        size *= 1 + (plan.request.logprobs or 0)
        reply = await self._lanes.run(size, lambda: scoring.scores_reply(plan, results))
        reply.truncated = plan.prompt.truncated or None
        return reply

    async def _reply(self, plan: Plan, completions: list[Completion]) -> Reply:
        """Writing its history renders the template again."""
        size = len(plan.prompt.text) if plan.request.keeps_history else 0
        return await self._lanes.run(size, lambda: _reply(plan, completions))

    def _without_model(self, request: Request) -> Reply | None:
        """The original's two replies that involve no model."""
        if not request.is_text or request.is_scoring:
            return None
        if not request.text:
            return Reply(text="", finish_reason="stop")
        if request.text.strip() == "RESET" and not self._settings.no_history:
            return Reply(text="History has been reset", finish_reason="stop", history="", turns=0)
        return None

    def info(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "model": settings.model_name,
            "source": settings.model,
            "fingerprint": self._fingerprint,
            **self._model.facts,
            "template": settings.prompt_template,
            **self._prompters.describe(),
            "adapters": self._model.adapters.names(),
            "plugins": list(self._tools.plugins),
            "limits": {
                "max_context": self._model.context,
                "max_new_tokens": settings.max_new_tokens,
                "max_batch": settings.max_batch,
                "max_waiting": settings.max_waiting,
                "max_message_bytes": requests.MAX_MESSAGE_BYTES,
                "vocabulary": self._model.tokenizer.size,
            },
        }


@asynccontextmanager
async def _until_interrupted(delivery: Delivery) -> AsyncIterator[None]:
    """Raises TimeoutError at the request's deadline, or as soon as it is interrupted."""
    timeout = delivery.incoming.request.timeout
    left = None if timeout is None else delivery.submitted + timeout - time.monotonic()
    if delivery.interrupted or (left is not None and left <= 0):
        raise TimeoutError
    async with asyncio.timeout(left) as scope:
        delivery.on_interrupt = lambda: None if scope.expired() else scope.reschedule(0)
        try:
            yield
        finally:
            delivery.on_interrupt = None


def _reply(plan: Plan, completions: list[Completion]) -> Reply:
    first = completions[0]
    reply = Reply(**msgspec.structs.asdict(first.result))
    if plan.request.n > 1 or plan.request.num_beams > 1:
        reply.outputs = [completion.result for completion in completions]
    if plan.request.keeps_history:
        reply.history, reply.turns = first.history, plan.request.turns + 1
    reply.truncated = plan.prompt.truncated or None
    prompt_tokens = len(plan.prompt.ids)
    outputs = [completion.turns for completion in completions]
    reply.usage = Usage(
        prompt_tokens,
        completion_tokens=sum(each.generated for each in outputs),
        cached_tokens=min(prompt_tokens, *(each.cached or 0 for each in outputs)),
        reasoning_tokens=sum(each.reasoning_tokens for each in outputs),
    )
    return reply
