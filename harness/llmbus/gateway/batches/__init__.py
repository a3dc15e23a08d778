"""OpenAI's `/v1/files` and `/v1/batches`. All their state is in the keys of the first queue.

`routes.py` has the handlers, and `files.py` and `store.py` keep the records. In the background,
`service.py` claims a batch, `runner.py` works through it, and `lines.py` answers each line.
"""
