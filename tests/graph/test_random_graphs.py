import numpy as np
import pytest
from graph.random_graphs import random_graph

import tegula
from tegula.graph import evaluator, passes
from tegula.graph.interface import Interface, Leaf
from tegula.graph.module import Module


def module_of(graph):
    parameters = {x.attrs["name"]: Leaf(number) for number, x in enumerate(graph.inputs)}
    results = [Leaf(number) for number in range(len(graph.outputs))]
    return Module(passes.finish(graph), Interface(parameters, len(parameters), results))


def check(module, graph, arrays, n, device="cpu"):
    found = module(*(tegula.to_device(x, device) for x in arrays))
    for mine, expected in zip(found, evaluator.evaluate(graph, arrays, {"n": n}), strict=True):
        np.testing.assert_allclose(np.asarray(mine), expected, rtol=1e-6, strict=True)


@pytest.mark.slow
@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", range(40))
def test_a_compiled_graph_agrees_with_its_evaluator(seed, tmp_path):
    graph, inputs = random_graph(seed)
    module = module_of(graph)
    check(module, graph, inputs(5), 5)
    module.save(tmp_path / "graph")
    loaded = tegula.graph.load(tmp_path / "graph")
    for n in (37, 1, 39):
        check(loaded, graph, inputs(n), n)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(12))
def test_the_same_graph_runs_on_a_gpu(seed, gpu):
    graph, inputs = random_graph(seed)
    check(module_of(graph), graph, inputs(5), 5, gpu)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("length", [11, 50, 100])
def test_a_gpu_sorts_stably(rng, length, gpu):
    x = rng.integers(0, 9, (3, length)).astype(np.float32)
    module = tegula.graph.trace(lambda x: np.argsort(x, stable=True), tegula.Spec(x.shape, "float32"))
    np.testing.assert_array_equal(np.asarray(module(tegula.to_device(x, gpu))), np.argsort(x, stable=True))
