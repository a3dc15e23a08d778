"""The wiring of a worker, and one request from start to end: read `handler.py` first."""
