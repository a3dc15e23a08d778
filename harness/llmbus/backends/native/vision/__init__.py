"""The vision towers of multimodal models, on the same kernels as the decoder.

`loading.py` finds a model's tower, and each family has a file of its own. `family.py` says what a
family gives, and `layers.py` runs the parts that they share.
"""
