"""The tasks of a pooling model: embed, rerank and classify.

Each tokenizes the request's texts and gets one vector for each from the engine. Nothing is
journalled: a worker that takes such a request over runs it again, with the same result.
"""

import base64
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmbus.backends.interface import PoolingModel
from llmbus.cpu_pools import CpuPools, check_deadline
from llmbus.engine.jobs import Job, Pooling
from llmbus.engine.model_thread import Engine
from llmbus.protocol import Reply, Request, RequestError
from llmbus.protocol.replies import Label, Ranked, Usage
from llmbus.protocol.requests import MAX_INPUTS
from llmbus.protocol.values import shorten
from llmbus.settings import Settings
from llmbus.text.codec import LONG_CHARACTERS, Codec
from llmbus.text.passages import cut
from llmbus.worker.identity import pooling_fingerprint, vector_space
from llmbus.worker.work import Perform, Work

MAX_TOKENS = 4 << 20  # This limits one request. A query counts once for each document.
# Short texts are packed into one job, since each job costs a trip through the event loop.
_PACKED_TOKENS = 192
_BYTES_A_VALUE = {"base64": 5.4, "float": 22, "label": 48}  # These estimate a reply's size.


@dataclass
class _Encoded:
    """A request's texts as engine jobs, and the vectors that those jobs returned."""

    jobs: list[Job] = field(default_factory=list)
    tokens: int = 0
    # This counts the tokens that truncation removed, by the text's index.
    dropped: dict[int, int] = field(default_factory=dict)
    vectors: list[bytes] = field(default_factory=list)

    def reply(self, **results: Any) -> Reply:
        return Reply(
            text="",
            finish_reason="stop",
            usage=Usage(self.tokens, 0, 0),
            truncated=sum(self.dropped.values()) or None,
            truncated_inputs=list(self.dropped) or None,
            **results,
        )


class RetrievalTasks:
    """The `ModelTasks` of a worker whose model is an embedder, a reranker or a classifier."""

    def __init__(self, settings: Settings, model: PoolingModel, engine: Engine) -> None:
        self.fingerprint = pooling_fingerprint(model)
        self._vector_space = vector_space(model, settings.bits)
        self._truncate = settings.truncate
        self._model = model
        self._engine = engine
        self._codec = Codec(model.tokenizer, markup="")
        self._cpu_pools = CpuPools()
        self.tasks: dict[str, Perform] = {"embed": self._embed}
        if model.labels:
            ranks = {"rerank": self._rerank} if len(model.labels) == 1 else {}
            self.tasks = {**ranks, "classify": self._classify}

    async def close(self) -> None:
        """Does nothing, since these tasks hold nothing open."""

    def describe(self) -> dict[str, Any]:
        model = self._model
        limits = {"max_context": model.context, "max_inputs": MAX_INPUTS}
        own: dict[str, Any] = {
            "dimensions": model.dimensions,
            "prompts": dict(model.prompts),
            "vector_space": self._vector_space,
        }
        own = {"labels": list(model.labels)} if model.labels else own
        return {**model.facts, **own, "adapters": [], "limits": limits}

    async def _embed(self, work: Work) -> Reply:
        request, model = work.request, self._model
        texts, width = _inputs(request), request.dimensions or model.dimensions
        if width > model.width:
            raise RequestError("bad_request", f"dimensions can be at most {model.width} here")
        kind = request.encoding_format or "float"
        cure = "send fewer at once" + ', or set "encoding_format": "base64"' * (kind == "float")
        _check_size(work, len(texts) * width * _BYTES_A_VALUE[kind], cure)
        normalize = model.normalizes if request.normalize is None else request.normalize
        encoded = await self._run_model(work, "input", texts, width, normalize=normalize)

        def spelled(vector: bytes) -> list[float] | str:
            return base64.b64encode(vector).decode() if kind == "base64" else _floats(vector)

        size = len(texts) * width // 4
        embeddings = await self._cpu_pools.run(size, lambda: list(map(spelled, encoded.vectors)))
        return encoded.reply(embeddings=embeddings, vector_space=self._vector_space)

    async def _rerank(self, work: Work) -> Reply:
        request = work.request
        pairs = [(request.query or "", document) for document in request.documents or ()]
        encoded = await self._run_model(work, "documents", pairs)
        logits = [_floats(vector)[0] for vector in encoded.vectors]
        scores = logits if request.normalize is False else list(map(_sigmoid, logits))
        return encoded.reply(ranking=[Ranked(i, scores[i]) for i in _best(logits, request.top_n)])

    async def _classify(self, work: Work) -> Reply:
        request, names = work.request, self._model.labels
        texts = _inputs(request)
        size = len(texts) * sum(len(name) + _BYTES_A_VALUE["label"] for name in names)
        share = min(1, (request.top_n or len(names)) / len(names))
        _check_size(work, size * share, "send fewer at once, or set top_n")
        encoded = await self._run_model(work, "input", texts)
        activation = "none" if request.normalize is False else self._model.activation

        def labels(vector: bytes) -> list[Label]:
            scores = _scores(logits := _floats(vector), activation)
            return [Label(names[i], scores[i]) for i in _best(logits, request.top_n)]

        found = await self._cpu_pools.run(int(size), lambda: list(map(labels, encoded.vectors)))
        return encoded.reply(labels=found)

    async def _run_model(
        self,
        work: Work,
        name: str,
        texts: Sequence[Sequence[str]],
        dimensions: int | None = None,
        *,
        normalize: bool = False,
    ) -> _Encoded:
        """Tokenizes `texts` and gets a vector for each.

        Each item is one text or a pair. `name` is the request's field that they came from, for
        error messages.
        """
        request = work.request
        if request.adapter not in (None, "base"):
            raise RequestError("unsupported", "this worker has no adapters; leave adapter out")
        prompt = self._prompt(request)

        def prepare() -> _Encoded:
            encoded, skipped = _Encoded(), self._unpooled_tokens(prompt)
            passages = self._passages(encoded, name, prompt, texts, request)
            for ids, types, lengths in self._pack(passages):
                pooling = Pooling(lengths, types, skipped, dimensions, normalize)
                job = Job(
                    ids,
                    1,
                    priority=request.priority,
                    cache_salt=request.cache_salt,
                    request=work.delivery.salt,
                    pooling=pooling,
                )
                encoded.jobs.append(job)
            return encoded

        encoded = await self._cpu_pools.run(work.delivery.incoming.size, prepare)
        work.tokenized_at = time.monotonic()
        results = await self._engine.run_all(encoded.jobs)
        encoded.vectors = [vector for outputs in results for vector in outputs[-1].vectors]
        return encoded

    def _prompt(self, request: Request) -> str:
        """Returns the checkpoint's prefix for the texts, such as "query: "."""
        prompts, name = self._model.prompts, request.prompt_name
        if name is not None and name not in prompts:
            has = f"it has {', '.join(prompts)}" if prompts else "it has none, so leave that out"
            raise RequestError("bad_request", f'the model has no prompt "{shorten(name)}"; {has}')
        return self._model.default_prompt if name is None else prompts[name]

    def _unpooled_tokens(self, prompt: str) -> int:
        """Returns how many leading tokens the pooling skips.

        Some checkpoints leave out their prompt, and the special tokens before it.
        """
        if self._model.pools_prompt or not prompt:
            return 0
        before = [token for token, _ in self._model.frames.single.parts].index(None)
        return before + len(self._encode(prompt, "", None))

    def _encode(self, prompt: str, text: str, max_tokens: int | None) -> list[int]:
        """Tokenizes `prompt + text`. Only the checkpoint's `prompt` can spell control tokens."""
        if self._model.lowercases:
            prompt, text = prompt.lower(), text.lower()
        return self._codec.encode(prompt + self._codec.escape(text), max_tokens=max_tokens)

    def _passages(
        self,
        encoded: _Encoded,
        name: str,
        prompt: str,
        texts: Sequence[Sequence[str]],
        request: Request,
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the token ids and token types of each text or pair, truncated if that is allowed.

        It adds the counts of kept and dropped tokens to `encoded`.
        """
        model, how = self._model, request.truncation or self._truncate or "error"
        max_tokens = None if how in ("oldest", "middle") else model.context
        # All pairs share a query, which is tokenized once.
        first: tuple[str, list[int]] | None = None
        for index, (text, *second) in enumerate(texts):
            check_deadline()
            if first is None or first[0] is not text:
                first = text, self._encode(prompt, text, max_tokens)
            parts = [first[1], *(self._encode("", each, max_tokens) for each in second)]
            frame = model.frames.pair if second else model.frames.single
            count = frame.added + sum(map(len, parts))
            if count > model.context:
                room = model.context - frame.added
                # A query that took more than half would leave too little of a document to rank.
                blames_query = name == "documents" and len(parts[0]) > room // 2
                if how == "error" or (how == "documents" and blames_query):
                    what = f"{name}[{index}]"
                    what = f"the query, with {what}," if blames_query else what
                    is_exact = max(map(len, [text, *second])) <= LONG_CHARACTERS
                    raise _overflow(what, count, model.context, is_exact=is_exact)
                parts = cut(parts, room, how)
                encoded.dropped[index] = count - model.context
            if not count:
                raise RequestError("bad_request", f"{name}[{index}] has no tokens")
            encoded.tokens += min(count, model.context)
            if encoded.tokens > MAX_TOKENS:
                problem = f"the texts have over {MAX_TOKENS:,} tokens; send fewer at once"
                raise RequestError("too_large", problem)
            yield frame.around(parts)

    def _pack(
        self, passages: Iterator[tuple[list[int], list[int]]]
    ) -> list[tuple[list[int], list[int], list[int]]]:
        """Packs short passages together.

        Returns each job's ids, token types and passage lengths.
        """
        max_tokens = _PACKED_TOKENS if self._model.packs_sequences else 0
        packs: list[tuple[list[int], list[int], list[int]]] = []
        for ids, types in passages:
            if not packs or len(packs[-1][0]) + len(ids) > max_tokens:
                packs.append(([], [], []))
            for joined, more in zip(packs[-1], (ids, types, [len(ids)]), strict=True):
                joined.extend(more)
        return packs


def _inputs(request: Request) -> list[Sequence[str]]:
    given = [request.input] if isinstance(request.input, str) else request.input or []
    return [(each,) if isinstance(each, str) else each for each in given]


def _overflow(what: str, count: int, context: int, *, is_exact: bool) -> RequestError:
    has = f"{'' if is_exact else 'at least '}{count} tokens"
    cure = 'Shorten or split it, or set "truncate": true to have it cut'
    return RequestError(
        "context_overflow", f"{what} makes {has}, and the model reads {context}. {cure}"
    )


def _check_size(work: Work, size: float, cure: str) -> None:
    if size > (most := work.delivery.most_bytes):
        problem = f"the reply would have about {size:,.0f} bytes, and the limit is {most:,}"
        raise RequestError("too_large", f"{problem}; {cure}")


def _floats(vector: bytes) -> list[float]:
    check_deadline()
    return list(memoryview(vector).cast("f"))


def _best(logits: Sequence[float], count: int | None) -> list[int]:
    """Returns the indexes of the `count` highest logits, with the earlier first among equals.

    It sorts by logit because scores near 1 round to the same value.
    """
    return sorted(range(len(logits)), key=lambda index: -logits[index])[:count]


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))


def _scores(logits: list[float], activation: str) -> list[float]:
    if activation != "softmax":
        return list(map(_sigmoid, logits)) if activation == "sigmoid" else logits
    peak = max(logits)
    weights = [math.exp(logit - peak) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
