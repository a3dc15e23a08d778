"""Reads rows from text files, for `llmbus batch` and for the gateway's `/v1/batches`."""
