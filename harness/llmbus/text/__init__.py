"""Converts between a conversation and tokens, in both directions.

`prompter.py` turns a request into a prompt. `detokenizer.py` and `output_parser.py` turn the
model's tokens into text, reasoning and tool calls. Nothing here imports torch or Redis.
"""
