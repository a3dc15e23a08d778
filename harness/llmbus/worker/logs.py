"""Formats a worker's log, with one line for each event, as text or as JSON.

`llmbus serve` sets it up. A caller adds named values to a line with `extra={"facts": {...}}`.
"""

import json
import logging
from typing import Any

from llmbus.settings import Settings


def _quoted(value: object) -> object:
    """Quotes a value as JSON, so that a request's id cannot forge a line of the log."""
    return value if isinstance(value, int | float) else json.dumps(value)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = "".join([f" {k}={_quoted(v)}" for k, v in getattr(record, "facts", {}).items()])
        return f"{self.formatTime(record)} {record.levelname:<7} {record.message}{facts}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event: dict[str, Any] = {
            "time": round(record.created, 3),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        return json.dumps(event)


def configure_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("llmbus").setLevel(logging.DEBUG if settings.verbose else logging.INFO)
    logging.captureWarnings(True)
    # No line shows the caller, the thread or the process, so the records need not look them up.
    logging._srcfile = None  # The logging HOWTO documents this, among its optimizations.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
