"""Finds and reads PEFT adapters."""
