"""Reads a model's files, from a disk or the hub, into specs and tensors. It runs no model."""
