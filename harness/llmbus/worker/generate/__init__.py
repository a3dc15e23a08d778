"""How a worker generates text, from a request to its reply.

`tasks.py` is the entry. It has `plan.py` settle the prompt and the sampling, and runs a
`Completion` for each output. A completion alternates the model's turns (`turns.py`) with tool
calls, and `progress.py` journals and streams all that they produce.
"""
