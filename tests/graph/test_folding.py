"""What is computed beforehand behaves as it would have in the run."""

import numpy as np
import pytest

from tegula.graph import primitives
from tegula.graph.executable import Executable
from tegula.graph.ir import Graph
from tegula.graph.passes import finish


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_bad_constant_id_still_raises(bad):
    ids, weight = map(primitives.constant, (np.array([bad, 0]), np.ones((4, 8), np.float32)))
    graph = finish(Graph((), (primitives.op("embedding", ids=ids, weight=weight),)))
    with pytest.raises(IndexError):
        Executable(graph)(np.empty((2, 8), np.float32))
