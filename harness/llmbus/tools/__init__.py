"""Finds the plugins that a model may call, and runs them in child processes that can be killed."""
