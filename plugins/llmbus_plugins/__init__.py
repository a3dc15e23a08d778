"""The built-in tools: plain typed functions that import nothing of llmbus."""
