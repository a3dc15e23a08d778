"""The scripted model with other weights, as it were: it writes letters in place of digits.

`python -m tests.support.successor FLAGS` is a worker process on it.
"""

import sys

from tests.support.scripted import obey, scripted, serve

COMMAND = (sys.executable, "-m", "tests.support.successor")


def lettered(text):
    return text.translate(str.maketrans("0123456789", "abcdefghij"))


if __name__ == "__main__":
    serve(scripted(lambda prompt: lettered(obey(prompt)), digest="successor"))
