"""Builds the CPU kernels. Without a C compiler the package still installs and uses torch."""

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
