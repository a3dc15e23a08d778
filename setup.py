"""Builds the CPU kernels, which need GCC and OpenMP.

Where they do not compile, the package still installs, and the worker says that it uses torch.
"""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("harness/llmbus/kernels/c")

setup(
    ext_modules=[
        Extension(
            "llmbus.kernels._cpu",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=["-O3", "-g0", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno"],
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            optional=True,
        )
    ]
)
