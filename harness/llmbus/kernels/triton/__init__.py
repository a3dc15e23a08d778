"""The Triton kernels, each beside the function that launches it. `triton_kernels.py` calls those.

They read activations of any float type and compute in fp32. None is specialised for a number of
rows, so a new batch size never waits for the compiler. In this package, a "program" is Triton's:
one block of a launch.
"""
