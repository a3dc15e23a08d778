"""Rows in and results out, for `llmbus batch` and the gateway alike."""
