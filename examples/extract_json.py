"""Turns free text into a typed object. The schema is enforced while the model writes.

Start a worker with `llmbus serve`, then run this.
"""

from typing import Annotated

import msgspec

from llmbus import Client

Short = Annotated[str, msgspec.Meta(max_length=40)]


class Person(msgspec.Struct, forbid_unknown_fields=True):
    name: Short
    age: Annotated[int, msgspec.Meta(ge=0, le=130)]
    city: Short


TEXT = "Maria is 34 years old and lives in Lisbon."

with Client() as client:
    person = client.parse(f"{TEXT}\n\nGive the name, age and city as JSON.", Person, temperature=0)
    print(msgspec.json.encode(person).decode())
