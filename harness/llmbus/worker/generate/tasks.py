"""The tasks of a language model: generate, score and tokenize. `handler.py` calls them."""

import time
from functools import partial
from typing import Any

import msgspec

from llmbus.backends.interface import Model
from llmbus.concurrency import together
from llmbus.cpu_pools import CpuPools
from llmbus.engine.model_thread import Engine
from llmbus.grammars.compiling import ConstraintCompiler
from llmbus.protocol import Reply, Request
from llmbus.protocol.replies import Usage
from llmbus.redis.blobs import Blobs
from llmbus.settings import Settings
from llmbus.text.codec import Tokenizer
from llmbus.text.compat.catalog import TemplateCatalog
from llmbus.text.prompters import Prompters
from llmbus.tools.pool import ToolPool
from llmbus.worker.generate import beams, scoring
from llmbus.worker.generate.attachments import HISTORY_SECONDS, AttachmentReader
from llmbus.worker.generate.choices import ChoiceScorer
from llmbus.worker.generate.completion import Completion
from llmbus.worker.generate.old_journals import OldPlanners
from llmbus.worker.generate.plan import Plan, Planner
from llmbus.worker.generate.progress import check_logprobs
from llmbus.worker.identity import fingerprint
from llmbus.worker.work import Work


class GenerationTasks:
    """The `ModelTasks` of a worker whose model generates text."""

    def __init__(
        self,
        settings: Settings,
        model: Model,
        catalog: TemplateCatalog,
        engine: Engine,
        tools: ToolPool,
        blobs: Blobs,
    ) -> None:
        self._settings = settings
        self._model = model
        self._engine = engine
        self._tools = tools
        self._catalog = catalog
        self._prompters = self._prompters_with(model.tokenizer)
        self._cpu_pools = CpuPools()
        self._compiler = ConstraintCompiler(settings.redis_password, model.compile, self._cpu_pools)
        history_seconds = 0 if settings.no_history else min(settings.reply_ttl, HISTORY_SECONDS)
        markup = self._prompters.messages.format.images
        self._attachments = AttachmentReader(blobs, self._cpu_pools, markup, history_seconds)
        self._planner = self._planner_with(Planner, self._prompters)
        self._old_planners = OldPlanners(model, self._prompters_with, self._planner_with)
        self.fingerprint = fingerprint(settings, model, catalog, self._prompters)
        self.tasks = {
            "generate": self._generate,
            "score": self._score,
            "tokenize": self._tokenize,
        }

    async def close(self) -> None:
        await self._compiler.close()

    def describe(self) -> dict[str, Any]:
        return {
            **self._model.facts,
            "inputs": ["text", "image"] if self._attachments.sees else ["text"],
            "template": self._settings.prompt_template,
            **self._prompters.describe(),
            "adapters": self._model.adapters.names(),
            "adapter_versions": self._model.adapters.versions(),
            "plugins": list(self._tools.plugins),
            "limits": {
                "max_context": self._model.context,
                "max_new_tokens": self._settings.max_new_tokens,
                "vocabulary": self._model.tokenizer.size,
            },
        }

    async def _generate(self, work: Work) -> Reply:
        """Runs the request's samples or beams, each as a `Completion`, and builds the reply."""
        request = work.request
        if reply := self._without_model(request):
            work.progress.emit(0, reply.text)
            return reply
        plan = await self._plan(work)
        # The reply's length is known, so one that is too large fails at once.
        if request.ignore_eos and request.logprobs is not None:
            tokens = min(plan.job.max_new_tokens, plan.context - len(plan.prompt.ids))
            check_logprobs(request.n * tokens * (1 + request.logprobs))
        completions: list[Completion] = []
        scorer = ChoiceScorer(plan, self._engine, self._cpu_pools)

        def begin(index: int) -> Completion:
            parts = work.progress, self._engine, scorer, self._tools, self._settings
            completions.append(Completion(plan, index, *parts))
            work.so_far = partial(self._reply, plan, completions)
            return completions[-1]

        if request.num_beams > 1 and scorer.choices:
            # The choices are scored whole, so a beam search could find nothing more.
            best = min(len(scorer.choices), request.n if request.n > 1 else request.num_beams)
            await together([begin(index).run() for index in range(best)])
        elif request.num_beams > 1:
            found = await beams.search(plan, self._engine)
            for index, beam in enumerate(found[: request.n if request.n > 1 else None]):
                await begin(index).adopt(beam.tokens, stopped=beam.stopped, beam_score=beam.score)
        else:
            await together([begin(index).run() for index in range(request.n)])
        return await self._reply(plan, completions)

    async def _score(self, work: Work) -> Reply:
        plan = await self._plan(work)
        size = work.delivery.incoming.size + 1024 * len(plan.request.score or ())
        jobs = await self._cpu_pools.run(size, lambda: scoring.scoring_jobs(plan))
        results = await self._engine.run_all(jobs)
        size *= 1 + (plan.request.logprobs or 0)
        reply = await self._cpu_pools.run(size, lambda: scoring.scores_reply(plan, results))
        reply.truncated = plan.prompt.truncated or None
        return reply

    async def _tokenize(self, work: Work) -> Reply:
        prompt = await self._planner.whole_prompt(
            *await self._attachments.read(work.delivery.incoming, work.warnings)
        )
        work.progress.emit(0, prompt.text)
        ids = prompt.ids
        return Reply(text=prompt.text, finish_reason="stop", tokens=ids, count=len(ids))

    async def _plan(self, work: Work) -> Plan:
        """Reads the request's journal, if it has one, and plans by the rules of its format."""
        adapter = await self._model.adapters.get(work.request.adapter)
        digest = adapter.digest if adapter else None
        work.progress.resume(self.fingerprint, digest, self._model.tokenizer.size)
        planner = await self._old_planners.get(work.progress.journal_format) or self._planner
        delivery = work.delivery
        incoming, pictures = await self._attachments.read(delivery.incoming, work.warnings)
        plan = await planner.plan(
            incoming, adapter, pictures, serial=delivery.serial, salt=delivery.salt
        )
        vision, names = self._model.vision, [image.picture.name for image in plan.prompt.images]
        work.progress.check_prompt(
            plan.prompt.ids, f"{vision.digest}{names}" if vision and names else ""
        )
        work.warnings += plan.warnings
        work.tokenized_at = time.monotonic()
        return plan

    def _prompters_with(self, tokenizer: Tokenizer) -> Prompters:
        model = self._model
        return Prompters(
            self._settings, self._catalog, tokenizer, model.response_template, model.vision
        )

    def _planner_with(self, kind: type[Planner], prompters: Prompters) -> Planner:
        plugins = self._tools.plugins
        return kind(
            self._settings, self._model, prompters, plugins, self._cpu_pools, self._compiler
        )

    async def _reply(self, plan: Plan, completions: list[Completion]) -> Reply:
        """Builds the reply as CPU work, since writing its history renders the template again."""
        size = len(plan.prompt.text) if plan.request.keeps_history else 0
        return await self._cpu_pools.run(size, lambda: _reply(plan, completions))

    def _without_model(self, request: Request) -> Reply | None:
        """Answers empty text and "RESET" as the original did, without running the model."""
        if not request.is_text:
            return None
        if not request.text:
            return Reply(text="", finish_reason="stop")
        if request.text.strip() == "RESET" and not self._settings.no_history:
            return Reply(text="History has been reset", finish_reason="stop", history="", turns=0)
        return None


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
        cached_tokens=min(each.cached or 0 for each in outputs),
        reasoning_tokens=sum(each.reasoning_tokens for each in outputs),
        image_tokens=plan.prompt.image_tokens,
    )
    return reply
