"""Stands in for the extension module, and has `remote.c` do the work in another process."""

import struct

import numpy as np

from llmbus.kernels.formats import FORMATS


class Remote:
    def __init__(self, process):
        self._process = process
        self._names = tuple(process.stdout.readline().decode().split())

    def instruction_sets(self):
        return self._names

    def make_linear(self, parts, *others):
        return len(parts), *(field for part in parts for field in part), *others

    def make_attention(self, *arguments):
        return arguments

    def linear(self, cpu, op, x, out, rows):
        self._call([0, self._names.index(cpu[0]), *op, x, rows], out)

    def attend(self, cpu, op, batch, qkv, out):
        self._call([1, self._names.index(cpu[0]), *op, len(qkv), *batch, qkv], out, op[0])

    def look_up(self, op, ids, out, rows):
        for token, row in zip(ids.tolist(), out, strict=True):
            self._call([2, *op, token], row)

    def _call(self, arguments, *results):
        for argument in arguments:
            data = _encode(argument)
            self._process.stdin.write(struct.pack("q", len(data)) + data)
        self._process.stdin.flush()
        for result in results:
            assert self._process.stdout.readinto(result) == result.nbytes, "the program died"


def _encode(value):
    if isinstance(value, str):
        value = list(FORMATS).index(value)
    if isinstance(value, int | float):
        return struct.pack("f" if isinstance(value, float) else "i", value)
    return b"" if value is None else np.ascontiguousarray(value).tobytes()
