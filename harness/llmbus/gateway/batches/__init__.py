"""OpenAI's `/v1/files` and `/v1/batches`. All their state is in the keys of the first queue."""
