"""Labels support tickets. Every answer is the likeliest of the labels, with its probability.

Start a worker with `llmbus serve`, then run this.
"""

from llmbus import Client

LABELS = ["billing", "bug", "shipping", "account"]
TICKETS = [
    "I was charged twice for my subscription this month.",
    "The app crashes whenever I open the settings page.",
    "My parcel has been stuck at the depot for a week.",
    "I forgot my password and the reset mail never arrives.",
]


# A small model needs to be shown the task: `choices` only keeps it to the labels.
EXAMPLES = {
    "The courier left my package at the wrong house.": "shipping",
    "Why is my invoice higher than last time?": "billing",
    "I cannot log in since I changed my e-mail address.": "account",
    "The export button shows an error and the screen freezes.": "bug",
}


def question(ticket: str) -> list[dict[str, str]]:
    task = f"Label each support ticket as one of: {', '.join(LABELS)}."
    messages = [{"role": "system", "content": task}]
    for example, label in EXAMPLES.items():
        messages += [{"role": "user", "content": example}, {"role": "assistant", "content": label}]
    return [*messages, {"role": "user", "content": ticket}]


with Client() as client:
    replies = client.map(map(question, TICKETS), choices=LABELS)
    for ticket, reply in zip(TICKETS, replies, strict=True):
        # The probability says how sure the model is, so that doubtful tickets can go to a person.
        print(f"{reply.text:<10}{reply.probabilities[reply.text]:>4.0%}  {ticket}")
