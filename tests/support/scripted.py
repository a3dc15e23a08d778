"""A model that says what it is told, a byte a token, and needs no torch.

`python -m tests.support.scripted FLAGS` is a real worker process on it. By default the user's last
text decides the reply: `say TEXT`, `count N`, `slow N` (counts, 5 ms a step), and for faults `die`,
`hang` and `raise`. Any other text is echoed.

`slow` keeps a request running until a test has inflicted its fault. After that the pace only costs
time, so a test may drop it: with `ProcessWorker.hurry`, or with `scripted(hurried=True)`.
"""

import os
import re
import signal
import sys
import time
from types import SimpleNamespace

from llmbus.backends.interface import Model
from llmbus.engine.jobs import Output
from llmbus.engine.stats import EngineStats
from llmbus.model_files.adapters.registry import BASE, Adapters
from llmbus.protocol import RequestError

START, END = "<|im_start|>", "<|im_end|>"


class ByteTokenizer:
    added_tokens = {}  # noqa: RUF012
    prefix = suffix = ()
    chat_template = f"{START}{END}"

    def __init__(self, specials=(END, START, "<|endoftext|>")):
        self.special_tokens = {token: 256 + i for i, token in enumerate(specials)}
        self.eos_ids = frozenset({256})
        self.size = 256 + len(specials)
        self.spellings = [bytes([i]) for i in range(256)] + [s.encode() for s in specials]
        self._split = re.compile(f"({'|'.join(map(re.escape, specials))})").split

    def encode(self, text):
        ids = []
        for part in self._split(text):
            ids += [self.special_tokens[part]] if part in self.special_tokens else part.encode()
        return ids

    def decode(self, ids):
        return b"".join(self.spellings[i] for i in ids).decode(errors="replace")

    def token_bytes(self, token):
        return self.spellings[token]

    def render_chat(self, messages, tools, *, prompt):
        turns = "".join(f"{START}{m['role']}\n{m['content']}{END}\n" for m in messages)
        return turns + (f"{START}assistant\n" if prompt else "")


def counted(count):
    return " ".join(map(str, range(count)))


def last_user_text(prompt):
    return prompt.rpartition(f"{START}user\n")[2].partition(END)[0]


def obey(prompt):
    text = last_user_text(prompt)
    verb, _, rest = text.partition(" ")
    if verb in ("count", "slow"):
        return counted(int(rest))
    return rest if verb == "say" else text


class ScriptedBackend:
    def __init__(self, tokenizer, script, hurried=False):
        self.hurried = hurried
        self._tokenizer = tokenizer
        self._script = script
        self._running = {}
        self.stats = EngineStats()
        self.jobs = []  # the last few, for tests to look at

    def add(self, job):
        if job.score_from is not None:
            raise RequestError("unsupported", "the scripted model has no probabilities")
        self.jobs = [*self.jobs[-63:], job]
        prompt = self._tokenizer.decode(job.prompt)
        reply = [*self._tokenizer.encode(self._script(prompt)), *self._tokenizer.eos_ids]
        left = reply[len(job.generated) :][: job.max_new_tokens]
        self._running[job] = last_user_text(prompt).partition(" ")[0], left[::-1]

    def abort(self, job):
        del self._running[job]

    def step(self):
        verbs = {verb for verb, _ in self._running.values()}
        if "die" in verbs:
            os._exit(9)
        if "raise" in verbs:
            raise RuntimeError("the model broke")
        if "hang" in verbs or ("slow" in verbs and not self.hurried):
            time.sleep(3600 if "hang" in verbs else 0.005)
        outputs = []
        for job, (_, left) in list(self._running.items()):
            token = left.pop()
            finish = "stop" if token in job.stop_ids else None if left else "length"
            outputs.append(Output(job, [token], finish=finish))
            if finish:
                del self._running[job]
        return outputs


def _no_constraints(kind, value):
    raise RequestError("unsupported", "the scripted model has no constraints")


def scripted(script=obey, tokenizer=None, digest="", hurried=False):
    """A loader for `Worker`. `script` maps the prompt to the reply."""
    tokenizer = tokenizer or ByteTokenizer()
    backend = ScriptedBackend(tokenizer, script, hurried)

    def load(settings):
        context = settings.max_context or 16384
        adapters = Adapters({None: None, BASE: None})
        facts = {"backend": "scripted"}
        return Model(backend, tokenizer, context, adapters, _no_constraints, facts, digest=digest)

    load.backend = backend
    return load


def serve(load):
    """Runs this process as a worker on a scripted model. SIGUSR1 hurries it."""
    # `load` stands in for this module, whose imports would be half of the time that a start takes.
    sys.modules["llmbus.backends.choose"] = SimpleNamespace(load_model=load)
    from llmbus.cli.serve import main

    signal.signal(signal.SIGUSR1, lambda *_: setattr(load.backend, "hurried", True))
    sys.exit(main(sys.argv[1:], load=load))


if __name__ == "__main__":
    serve(scripted())
