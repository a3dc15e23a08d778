"""Runs Redis and workers as child processes on one machine, for `llmbus up` and `llmbus demo`.

`service.py` watches the queues, `policy.py` decides which models are loaded, and `workers.py`
starts and stops them. Nothing here imports a model's libraries, so an idle `up` stays small.
"""
