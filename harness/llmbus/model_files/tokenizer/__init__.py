"""Loads a tokenizer and its chat template, from a checkpoint or a GGUF file."""
