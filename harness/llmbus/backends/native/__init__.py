"""The native back end, which runs models on llmbus's own kernels and not on transformers' code.

A source reads a checkpoint's config and tensors. A family turns the config into a spec, which is
plain data. `program.py` turns the spec into instructions, and `packing.py` the tensors into packed
matrices. `decoder.py` joins the two, and `runner.py` runs them for the engine. `loading.py` is the
entry point, and `pooling.py` is that for embedding models.
"""
