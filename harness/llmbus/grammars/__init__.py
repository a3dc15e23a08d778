"""Constrained decoding: schemas and tool calls become grammars, and grammars give token masks."""
