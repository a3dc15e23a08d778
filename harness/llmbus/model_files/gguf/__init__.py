"""Finds and reads GGUF files."""
