"""The model thread, the scheduler and the page table, which see integers but no tensors or text.

`model_thread.py` is the worker's way in. `scheduler.py` does continuous batching over the KV cache
that `page_table.py` manages. A page is what vLLM calls a block. A row is one token's place in a
forward pass, and a stream is a sequence in decode, whose caller is waiting for its next token.
"""
