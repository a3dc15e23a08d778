"""Models that transformers loads, run in the fastest of three ways that is exact for them."""
