"""Stands in for the extension module, and has `remote.c` do the work in another process."""

import struct

import numpy as np


class Remote:
    def __init__(self, process):
        self._process = process
        self._names = tuple(process.stdout.readline().decode().split())

    def instruction_sets(self):
        return self._names

    def make(self, *fields):
        self._call([0, *fields], [address := np.empty(1, np.int64)])
        return int(address[0])

    def run(self, *fields):
        self._call([1, *fields], _floats_among(fields))

    def weight_rows(self, *fields):
        self._call([2, *fields], _floats_among(fields))

    def _call(self, fields, results):
        for data in map(_encode, fields):
            self._process.stdin.write(struct.pack("q", len(data)) + data)
        self._process.stdin.flush()
        for result in results:
            assert self._process.stdout.readinto(result) == result.nbytes, "the program died"


def _floats_among(fields):
    return [each for each in fields if isinstance(each, np.ndarray) and each.dtype == np.float32]


def _encode(value):
    if isinstance(value, int | float):
        return struct.pack("f" if isinstance(value, float) else "q", value)
    return b"" if value is None else value.tobytes()
