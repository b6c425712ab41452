"""Measures of how an op's needs grow, none of which depends on the machine's speed."""

import tracemalloc

import numpy as np
import pytest

from tegula.compiler import semantics


def peak_bytes(run):
    """The most that NumPy holds at once. A kernel's own tiles have fixed sizes."""
    run()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def operations(run):
    """The elements that the interpreter computes one by one, over all blocks and turns."""
    evaluate, sizes = semantics.evaluate, []

    def counted(*arguments):
        result = evaluate(*arguments)
        sizes.append(np.size(result))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEGULA_BACKEND", "interpreter")
        run()
        patch.setattr(semantics, "evaluate", counted)
        run()
    return sum(sizes)
