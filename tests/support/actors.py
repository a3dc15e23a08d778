"""A scripted model with a real chat template, which keeps to real constraints."""

import random
from dataclasses import replace

import numpy as np
from tokenizers import AddedToken

from llmbus.engine.jobs import Output, TokenScore
from llmbus.grammars.masks import GrammarCompiler
from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from tests.support.models import tiny_tokenizer
from tests.support.scripted import scripted

# Thinks between tags that its prompt opens, and writes calls in tags. Old thoughts are dropped.
THINKER = """\
{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{% set last_user = messages | length - 1 - (messages | map(attribute='role') | list)[::-1].index('user') %}
{% for m in messages %}<|im_start|>{{ m.role }}:
{% if m.role == 'assistant' and loop.index0 > last_user %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}{% for call in m.tool_calls %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{{ mood }}:
<think>
{% if enable_thinking is false %}

</think>

{% endif %}{% endif %}"""  # noqa: E501


def tokenizer_for(
    template, special=(), added=("<think>", "</think>", "<tool_call>", "</tool_call>")
):
    source = tiny_tokenizer(template)
    source.add_tokens([AddedToken(token, special=True) for token in special], special_tokens=True)
    source.add_tokens([token for token in added if token not in special])
    source.bos_token = "<|endoftext|>"
    return source


def spelled(token):
    """Has an `Actor` write this control token in plain tokens."""
    return f"{token[0]}\0{token[1:]}"


class Says:
    """Goes on with `text`; or, if the prompt ends with a key of `after`, with that key's text."""

    def __init__(self, text, after=None):
        self.text, self.after = text, after or {}
        self.prompts = []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        return next((v for k, v in self.after.items() if prompt.endswith(k)), self.text)


class Actor:
    """A back end that says its lines while the constraint lets it, and then anything allowed."""

    def __init__(self, tokenizer, script, stride):
        self._tokenizer, self._script, self._stride = tokenizer, script, stride
        self._running = {}
        self.jobs = []

    def add(self, job):
        self.jobs.append(job)
        self._running[job] = self._outputs(job) if job.score_from is None else self._scores(job)

    def abort(self, job):
        del self._running[job]

    def step(self):
        outputs = [next(running) for running in self._running.values()]
        self._running = {out.job: self._running[out.job] for out in outputs if not out.last}
        return outputs

    def _outputs(self, job):
        tokenizer, chance = self._tokenizer, random.Random(job.sampling.seed)
        parts = self._script(tokenizer.decode(job.prompt)).split("\0")
        lines = [token for part in parts for token in tokenizer.encode(part)]
        lines.append(min(tokenizer.eos_ids))
        lines = lines[len(job.generated) :][::-1]
        cursor = job.constraint and job.constraint.follow(job.generated, job.stop_ids)
        tokens = []
        for count in range(1, job.max_new_tokens + 1):
            token = lines.pop() if lines else None
            if cursor and (token is None or cursor.forbidden(tokenizer.size)[token]):
                lines, token = [], self._improvise(cursor, chance, job)
            tokens.append(token)
            if cursor and token not in job.stop_ids:
                cursor.advance(token)
            stops = token in job.stop_ids or (cursor and cursor.complete)
            finish = "stop" if stops else "length" if count == job.max_new_tokens else None
            if finish or len(tokens) == self._stride:
                yield Output(job, tokens, finish=finish)
                tokens = []

    def _scores(self, job):
        """A token of its lines is certain, and any other is unlikely."""
        tokenizer, tokens = self._tokenizer, job.prompt[job.score_from :]
        lines = tokenizer.encode(self._script(tokenizer.decode(job.prompt[: job.score_from])))
        lines += [min(tokenizer.eos_ids)] * len(tokens)
        scores = [TokenScore(0.0 if a == b else -5.0) for a, b in zip(tokens, lines, strict=False)]
        yield Output(job, tokens, scores, "stop")

    def _improvise(self, cursor, chance, job):
        allowed = np.flatnonzero(~cursor.forbidden(self._tokenizer.size)).tolist()
        if len(allowed) > 100:  # free text: say a letter, or begin to close it
            ways = [t for t in allowed if t > 258 or self._tokenizer.decode([t]) in "a<\"'\n"]
            allowed = ways or allowed
        ends = [token for token in allowed if token in job.stop_ids]
        return chance.choice(ends or allowed)


def acting(script, source=None, *, stride=1, **model):
    """A loader for `Worker`. A step has `stride` tokens, as it may under speculation."""
    tokenizer = HfTokenizer(source or tokenizer_for(THINKER))
    backend = Actor(tokenizer, script, stride)

    def load(settings):
        plain = scripted(script, tokenizer)(settings)
        return replace(
            plain, backend=backend, compile=GrammarCompiler(tokenizer.for_constraints), **model
        )

    load.backend = backend
    return load
