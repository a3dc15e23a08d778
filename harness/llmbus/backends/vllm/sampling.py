"""Translates a job's sampling, scoring and constraint into vLLM's `SamplingParams`."""

import json
from collections.abc import Collection
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from llmbus.engine.jobs import Job
from llmbus.grammars.masks import Grammar
from llmbus.protocol import RequestError

MOST_BIASES = 1024  # with more, vLLM fails in the middle of a step
_GREEDY_BELOW, _COLDEST = 1e-5, 0.01
_RULED_OUT = -1e4


def depends_on_prompt_end(job: Job) -> bool:
    """Returns whether sampling depends on where the prompt ends, as well as on the tokens."""
    sampling = job.sampling
    return bool(job.constraint or sampling.presence_penalty or sampling.frequency_penalty)


def to_params(job: Job, repeated: int, eos_ids: Collection[int]) -> Any:
    """Returns the job's `SamplingParams`. vLLM generates `repeated` earlier tokens again."""
    sampling = job.sampling
    if job.score_from is not None:
        return _params(temperature=0, max_tokens=1, prompt_logprobs=job.logprobs or 0)
    if job.branches:
        if depends_on_prompt_end(job) or sampling.logit_bias or sampling.repetition_penalty != 1:
            problem = "on vLLM, beam search takes no constraint, logit_bias or penalty"
            raise RequestError("unsupported", f"{problem}; leave them out, or sample")
        return _params(temperature=0, max_tokens=1, logprobs=job.branches)

    bias = dict(sampling.logit_bias) | dict.fromkeys(sampling.suppressed_ids, _RULED_OUT)
    structured = None
    if isinstance(job.constraint, Grammar):
        structured = StructuredOutputsParams(grammar=_as_lark(job.constraint))
        bias |= {token: _RULED_OUT for token in eos_ids if token not in job.stop_ids}
    if len(bias) > MOST_BIASES:
        raise RequestError("unsupported", f"on vLLM, logit_bias has at most {MOST_BIASES} entries")
    greedy = sampling.temperature < _GREEDY_BELOW or not sampling.top_p
    # With the same seed, a resumed job would use the same random numbers over again.
    seed = (sampling.seed + len(job.generated) - repeated) % 2**63
    return _params(
        max_tokens=repeated + job.max_new_tokens,
        temperature=0 if greedy else max(sampling.temperature, _COLDEST),
        top_k=sampling.top_k,
        top_p=sampling.top_p or 1.0,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=None if greedy else seed,
        logit_bias=bias or None,
        stop_token_ids=sorted(job.stop_ids),
        logprobs=job.logprobs,
        structured_outputs=structured,
    )


def _params(**fields: Any) -> Any:
    """Turns off vLLM's detokenizing and EOS, since the worker decodes and the job has stop ids."""
    return SamplingParams(
        **fields,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def _as_lark(grammar: Grammar) -> str:
    """Returns the grammar in Lark, the only form for vLLM that keeps our JSON spacing options."""
    if not grammar.source.startswith("{"):
        return grammar.source
    [rules] = json.loads(grammar.source)["grammars"]
    return rules.get("lark_grammar") or f"start: %json {json.dumps(rules['json_schema'])}"
