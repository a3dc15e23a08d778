"""Answers a question from a handful of notes: embed, search, rerank, answer. First run:

llmbus up HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
    cross-encoder/ms-marco-MiniLM-L6-v2
"""

from operator import mul

from llmbus import Client

QUESTION = "Where do visitors leave their bicycles?"
NOTES = [
    "The canteen serves lunch from noon until two.",
    "Visitors can park their cars in the garage on Mill Street.",
    "Bicycles of visitors go in the shed behind the library.",
    "Staff may borrow a bicycle for trips into town.",
    "The library closes at six on Fridays.",
    "Fire drills take place on the first Monday of each month.",
]

with (
    Client(queue="all-MiniLM-L6-v2") as embedder,
    Client(queue="ms-marco-MiniLM-L6-v2") as reranker,
    Client() as chat,
):
    # This model's vectors have length 1, so a dot product is a cosine.
    asked, *vectors = embedder.embed([QUESTION, *NOTES]).embeddings
    cosines = {note: sum(map(mul, asked, v)) for note, v in zip(NOTES, vectors, strict=True)}
    nearest = sorted(NOTES, key=cosines.get, reverse=True)[:3]

    # A cross-encoder reads the question and a note together, which is slower and more exact.
    [best] = reranker.rerank(QUESTION, nearest, top_n=1).ranking
    print(f"{best.score:.0%} {nearest[best.index]}")

    prompt = f"{nearest[best.index]}\n\nAnswer in one sentence: {QUESTION}"
    print(chat.ask(prompt, temperature=0, max_new_tokens=40).text)
