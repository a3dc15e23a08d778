"""OpenAI's HTTP API in front of queues. It is an ordinary client of them, and keeps no state."""
