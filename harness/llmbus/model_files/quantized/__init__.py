"""Reads checkpoints that other libraries quantized, as their exact codes and scales."""
