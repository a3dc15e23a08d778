"""What workers and clients share of Redis: its keys, and connections to it."""
