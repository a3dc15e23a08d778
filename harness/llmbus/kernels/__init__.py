"""The tensor operations of a forward pass, which the native back end runs.

`operations.py` defines the operations, and `interface.py` says how a list of them becomes a
program. There are three implementations: `torch_kernels.py` is the reference, `c_kernels.py` runs
on CPUs, and `triton_kernels.py` runs on GPUs. `formats.py` defines how weights are stored.
"""
