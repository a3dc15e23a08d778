"""The GPU kernels, each beside the function that launches it. `triton_kernels.py` puts them to use.

They read rows of any float type and compute in fp32. None is compiled for a number of rows.
"""
