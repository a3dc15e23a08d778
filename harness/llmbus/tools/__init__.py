"""Finding plugins, and running them in child processes that can be killed."""
