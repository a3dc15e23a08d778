"""OpenAI's and Anthropic's HTTP APIs, as a client of the queues. All its state is in Redis."""
