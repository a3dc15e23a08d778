"""Adapts vLLM's `LLMEngine` to `Backend`: jobs become its requests, and its outputs become ours."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from vllm.exceptions import VLLMClientError

from llmbus.backends.vllm.lora import LoraFolder
from llmbus.backends.vllm.sampling import depends_on_prompt_end, to_params
from llmbus.engine.jobs import Job, Output, TokenScore
from llmbus.grammars.masks import Grammar, GrammarCursor
from llmbus.model_files.hub import as_load_error
from llmbus.protocol import LoadError, RequestError
from llmbus.protocol.values import shorten
from llmbus.text.codec import Tokenizer

_IDLE_SECONDS = 0.001


@dataclass
class _Request:
    job: Job
    # vLLM cannot be told that part of a prompt was output. Where that matters, a resumed job starts
    # over with the same seed, and these are the tokens that it has yet to repeat.
    to_repeat: list[int]
    cursor: GrammarCursor | None


class VllmBackend:
    def __init__(self, engine: Any, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._numbers = count()
        self._requests: dict[str, _Request] = {}
        self._names: dict[Job, str] = {}

    def install(self, lora: LoraFolder) -> None:
        """Loads a LoRA before its first step, in which a bad file would take the engine down."""
        if not lora.installed:
            with as_load_error(f"adapter {lora.source}"):
                self._engine.add_lora(lora.request)
            lora.installed = True

    def add(self, job: Job) -> None:
        if job.score_from is not None and _scoring_would_crash(self._engine.vllm_config):
            cure = "give vLLM --lora-target-modules, without lm_head"
            raise RequestError("unsupported", f"vLLM cannot score on a CPU with adapters; {cure}")
        to_repeat = list(job.generated) if depends_on_prompt_end(job) else []
        prompt = [*job.prompt] if to_repeat else [*job.prompt, *job.generated]
        if len(prompt) >= (context := self._engine.model_config.max_model_len):
            raise RequestError("context_overflow", f"vLLM reads at most {context - 1} tokens")
        lora = job.adapter if isinstance(job.adapter, LoraFolder) else None
        name = str(next(self._numbers))
        salted = {"cache_salt": job.cache_salt} if job.cache_salt else {}
        try:
            if lora:
                self.install(lora)
            self._engine.add_request(
                name,
                {"type": "token", "prompt_token_ids": prompt} | salted,
                to_params(job, len(to_repeat), self._tokenizer.eos_ids),
                lora_request=lora.request if lora else None,
                priority=-job.priority,
            )
        except (VLLMClientError, ValueError, LoadError) as error:
            raise RequestError("unsupported", f"vLLM refuses: {shorten(str(error), 400)}") from None
        grammar = job.constraint if isinstance(job.constraint, Grammar) else None
        cursor = grammar.follow(job.generated, job.stop_ids) if grammar else None
        self._names[job] = name
        self._requests[name] = _Request(job, to_repeat, cursor)

    def abort(self, job: Job) -> None:
        name = self._names.pop(job)
        del self._requests[name]
        self._engine.abort_request([name])

    def step(self) -> list[Output]:
        results = self._engine.step()
        if not results:  # as while vLLM compiles a grammar, on a thread that needs the GIL
            time.sleep(_IDLE_SECONDS)
        outputs = []
        for result in results:
            request = self._requests[result.request_id]
            try:
                output = self._translate(request, result)
            except RequestError as error:
                output = Output(request.job, error=error)
            if output.last:
                self.abort(request.job)
            if output.last or output.tokens:
                outputs.append(output)
        return outputs

    def _translate(self, request: _Request, result: Any) -> Output:
        job, [completion] = request.job, result.outputs
        if completion.finish_reason not in (None, "stop", "length"):
            raise RequestError("internal", f"vLLM ended the request: {completion.finish_reason}")
        finish: Literal["stop", "length"] | None = completion.finish_reason
        if job.score_from is not None:
            tokens = list(job.prompt[job.score_from :])
            logprobs, finish = result.prompt_logprobs[job.score_from :], "stop"
        else:
            repeated = _skip_repeated(request.to_repeat, list(completion.token_ids))
            tokens = list(completion.token_ids[repeated:])
            logprobs = (completion.logprobs or [])[repeated:]
            if request.cursor and (end := self._follow(request.cursor, job, tokens)):
                tokens, finish = tokens[:end], "stop"
        wanted = job.branches or job.logprobs or 0
        scores = [_score(*pair, wanted) for pair in zip(tokens, logprobs, strict=False)]
        return Output(job, tokens, scores, finish, result.num_cached_tokens or 0)

    def _follow(self, cursor: GrammarCursor, job: Job, tokens: list[int]) -> int | None:
        """Returns how many of `tokens` complete the grammar, or None if they leave it open.

        The job ends there, whereas vLLM would go on to an EOS.
        """
        for number, token in enumerate(tokens, 1):
            if token in job.stop_ids or token in self._tokenizer.eos_ids:
                # vLLM also forces an EOS when its matcher fails, which must not pass for a result.
                if cursor.forbidden(self._tokenizer.size)[token]:
                    raise RequestError("internal", "vLLM ended the text against its constraint")
                return number
            cursor.advance(token)
            if cursor.complete:
                return number
        return None


def _scoring_would_crash(config: Any) -> bool:
    """Returns whether prompt log-probabilities would crash vLLM.

    Its CPU kernel for a LoRA on the output layer expects one row of logits for each request.
    """
    if config.lora_config is None or config.device_config.device_type != "cpu":
        return False
    return "lm_head" in (config.lora_config.target_modules or ["lm_head"])


def _skip_repeated(to_repeat: list[int], tokens: list[int]) -> int:
    """Checks `tokens` against a resumed job's earlier output, and returns how many repeat it."""
    repeated = min(len(to_repeat), len(tokens))
    if tokens[:repeated] != to_repeat[:repeated]:
        problem = "vLLM cannot resume this request, which has a constraint or a penalty"
        raise RequestError("unsupported", f"{problem}; send it again under a new id")
    del to_repeat[:repeated]
    return repeated


def _score(token: int, logprobs: Mapping[int, Any], alternatives: int) -> TokenScore:
    """Converts vLLM's log-probabilities, which list the chosen token whatever its rank."""
    pairs = sorted(((i, found.logprob) for i, found in logprobs.items()), key=lambda p: -p[1])
    return TokenScore(logprobs[token].logprob, pairs[:alternatives])
