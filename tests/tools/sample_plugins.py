import itertools
import os
import time


def greet(name: str, times: int = 1) -> list[str]:
    """Greets someone."""
    print("noise on standard output")
    return [f"hello {name}"] * times


def misbehave(how: str) -> str:
    """Hangs, crashes, hoards memory or talks too much."""
    if how == "hang":
        time.sleep(600)
    if how == "crash":
        os._exit(1)
    return "x" * (2 << 30 if how == "hoard" else 100_000)


def spin() -> int:
    """Computes for ever, without releasing Python's lock."""
    return sum(itertools.count())


def undocumented(x: int) -> int:
    return x


def untyped(x):
    """Has no annotation."""
