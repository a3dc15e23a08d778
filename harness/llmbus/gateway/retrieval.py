"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere and Jina do."""

import secrets
from typing import Any

from llmbus.client import Reply
from llmbus.gateway.answers import Json, not_cancelled
from llmbus.gateway.bodies import Body
from llmbus.gateway.errors import ApiError, bad_request
from llmbus.gateway.models import Models

_PASSED = "truncate", "normalize", "priority"


async def embeddings(data: bytes, models: Models) -> Json:
    body = Body(data)
    texts = body.take("input", str | list[Any])
    if texts is None:
        raise bad_request("input is required", "input")
    if texts and isinstance(texts[0], int | list):
        # They are tiktoken's, which to any model here would be other words.
        cure = "send texts. In LangChain, set check_embedding_ctx_length=False"
        raise ApiError(400, "unsupported", f"input holds token ids; {cure}", "input")
    options = body.passed(*_PASSED, "dimensions", "encoding_format", "prompt_name")
    route = await models.find(body.close(), "embed")
    reply = not_cancelled(await route.client.embed(texts, **options))
    data_of = enumerate(reply.embeddings or ())
    records = [{"object": "embedding", "index": i, "embedding": each} for i, each in data_of]
    return {"object": "list", "model": route.name, "data": records, **_counts(reply)}


async def rerank(data: bytes, models: Models) -> Json:
    body = Body(data)
    query, documents = body.take("query", str), body.take("documents", list[Any])
    if not (query and documents):
        raise bad_request("query and documents are required", "documents" if query else "query")
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in documents]
    echoes, options = body.take("return_documents", bool), body.passed(*_PASSED, "top_n")
    route = await models.find(body.close(), "rerank")
    reply = not_cancelled(await route.client.rerank(query, texts, **options))
    results = [
        {"index": each.index, "relevance_score": each.score}
        | ({"document": {"text": texts[each.index]}} if echoes else {})
        for each in reply.ranking or ()
    ]
    name = f"rerank-{secrets.token_hex(12)}"
    return {"id": name, "model": route.name, "results": results, **_counts(reply)}


def _counts(reply: Reply) -> Json:
    tokens = reply.usage.prompt_tokens if reply.usage else 0
    cut = {"truncated_inputs": reply.truncated_inputs} if reply.truncated else {}
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}, **cut}
