"""How a worker generates text, from a request's plan to its reply."""
