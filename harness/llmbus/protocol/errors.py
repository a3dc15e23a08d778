"""The exceptions that all of llmbus raises, and the error codes that replies carry."""

import re
from typing import Literal

ErrorCode = Literal[
    "bad_request",
    "too_large",
    "context_overflow",
    "unsupported",
    "overloaded",
    "timeout",
    "internal",
]


class LlmbusError(Exception):
    """The base of our errors.

    Its message is one line that names the cause and, if known, the cure.
    """


class RequestError(LlmbusError):
    """One request failed. Others are unharmed."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    def copy(self) -> "RequestError":
        """Returns the same error without a traceback, whose frames would keep a request alive."""
        return RequestError(self.code, self.message)


class StartupError(LlmbusError):
    """A process cannot start, or go on, as it is configured."""


class LoadError(StartupError):
    """A model or an adapter cannot be loaded. One that a request names fails only that request."""


class NotFused(LoadError):
    """The fused decoder cannot run this model exactly, though another back end may."""


def context_overflow(count: int | str, context: int, *, could_cut: bool) -> RequestError:
    """Returns the error for a prompt of `count` tokens, which `overflow_counts` can read back."""
    cure = "Shorten it" + ', or set "truncate": true to have it cut' * could_cut
    counts = f"{count} tokens, and the context holds {context} with the reply"
    return RequestError("context_overflow", f"the prompt has {counts}. {cure}")


def overflow_counts(message: str) -> tuple[int, int] | None:
    """Returns the tokens of the prompt and of the context, from `context_overflow`'s message."""
    found = re.search(r"(\d+) tokens, and the context holds (\d+)", message)
    return (int(found[1]), int(found[2])) if found else None
