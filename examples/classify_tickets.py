"""Labels support tickets. Every answer is one of the labels, because no other can be written.

Start a worker with `llmbus serve`, then run this.
"""

import math

from llmbus import Client

LABELS = ["billing", "bug", "shipping", "account"]
TICKETS = [
    "I was charged twice for my subscription this month.",
    "The app crashes whenever I open the settings page.",
    "My parcel has been stuck at the depot for a week.",
    "I forgot my password and the reset mail never arrives.",
]


def question(ticket: str) -> str:
    return f"Ticket: {ticket}\n\nWhich topic is this ticket about: {', '.join(LABELS)}?"


with Client() as client:
    replies = client.map(map(question, TICKETS), choices=LABELS, temperature=0)
    for ticket, reply in zip(TICKETS, replies, strict=True):
        print(f"{reply.text:<10}{ticket}")

    # Scoring says how sure the model is, so that doubtful tickets can go to a person.
    scores = client.score(question(TICKETS[0]), LABELS)
    total = sum(math.exp(score.logprob) for score in scores)
    print(", ".join(f"{score.text} {math.exp(score.logprob) / total:.0%}" for score in scores))
