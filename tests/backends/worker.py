"""`llmbus serve`, except that a job with one special seed is stopped and resumed as it runs.

That is what a back end sees of a worker's death, without the wait for a second worker to load.
"""

import sys
from dataclasses import replace

import msgspec

from llmbus.backends.choose import load_model
from llmbus.cli import serve

RESUMED_SEED = 4242
_EVERY = 5  # tokens


class Interrupting:
    def __init__(self, backend):
        self._backend = backend
        self._parts = {}  # the job that the back end runs -> the worker's job, and its tokens

    def add(self, job):
        self._backend.add(job)
        self._parts[job] = job, list(job.generated)

    def abort(self, job):
        part = next(part for part, (whole, _) in self._parts.items() if whole is job)
        del self._parts[part]
        self._backend.abort(part)

    def step(self):
        outputs = []
        for output in self._backend.step():
            job, tokens = self._parts.pop(part := output.job)
            tokens += output.tokens
            outputs.append(msgspec.structs.replace(output, job=job))
            if output.last:
                continue
            if job.sampling.seed == RESUMED_SEED and len(tokens) >= len(part.generated) + _EVERY:
                self._backend.abort(part)
                left = len(job.generated) + job.max_new_tokens - len(tokens)
                self._backend.add(part := replace(job, generated=(*tokens,), max_new_tokens=left))
            self._parts[part] = job, tokens
        return outputs


def load(settings):
    model = load_model(settings)
    return replace(model, backend=Interrupting(model.backend))


if __name__ == "__main__":
    sys.exit(serve.main(sys.argv[1:], load=load))
