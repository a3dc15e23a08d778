"""Drafts tokens with the multi-token prediction (MTP) layer that Qwen3.5 ships.

Its row at a position reads that position's token and the decoder's final hidden state of the one
before, and predicts the next token. `loading.py` is the entry point.
"""
