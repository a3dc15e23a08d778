"""The back end for models that the native one cannot run: it calls their forward in transformers.

A model runs with llmbus's paged attention plugged in where that is exact (`paged.py`), and
otherwise on its own cache, one request at a time (`own_cache.py`).
"""
