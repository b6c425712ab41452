"""Multiplies with enough copies of a packed weight that none stays in the cache."""

import numpy as np

from tegula import ops
from tegula.bench.harness import OUT_OF_CACHE_BYTES
from tegula.compiler.semantics import Array
from tegula.quant import PackedSpec
from tegula.quant.slabs import Slabs

SIZE = 4096


class Rotation:
    def __init__(self, kind: str, shape: tuple[int, int] = (SIZE, SIZE)) -> None:
        self.weight = PackedSpec(shape, kind).example(np.random.default_rng(0))
        self.file_bytes = sum(array.nbytes for array in self.weight.export().values())
        self.count = -(-OUT_OF_CACHE_BYTES // self.file_bytes)
        slabs = Slabs()
        self._copies = [slabs.copy(self.weight) for _ in range(self.count)]
        self._dense = self.weight.dequantize()

    def rows(self, count: int) -> Array:
        return np.random.default_rng(count).standard_normal((count, self.weight.shape[1]), np.float32)

    def expected(self, x: Array) -> Array:
        return np.asarray(x @ self._dense.T)

    def multiply(self, x: Array, out: Array, count: int | None = None) -> None:
        for weight in self._copies[:count]:
            ops.linear(x, weight, out=out)
