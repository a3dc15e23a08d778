"""Each back end is one way to run a model on token ids. `choose.py` picks one and loads it."""
