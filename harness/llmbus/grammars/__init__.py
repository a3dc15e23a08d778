"""Constrained decoding: JSON Schemas and tool calls become grammars, and those token masks."""
