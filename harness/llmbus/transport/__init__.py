"""Pub/sub and the durable queue. Both hand the worker the same kind of delivery."""
