"""Runs the example in every docstring of the language."""

import ast
import doctest
import inspect

import numpy as np
import pytest
from tile.sources import kernel_from

import tegula.tile as ct

FUNCTIONS = {name: item for name in ct.__all__ if inspect.isfunction(item := getattr(ct, name))}
MEMBERS = {
    member.__qualname__: member
    for owner in (ct.Array, ct.Partition, ct.Tile, ct.TiledView, ct.RawArrayMemory)
    for member in (owner, *vars(owner).values())
    if callable(member) and ">>>" in (member.__doc__ or "")
}
DOCUMENTED = FUNCTIONS | MEMBERS
ON_HOST = [name for name, item in DOCUMENTED.items() if item.__module__.endswith(".kernels")]
IN_KERNEL = [name for name in DOCUMENTED if name not in ON_HOST]


def examples_of(name):
    return doctest.DocTestParser().get_examples(DOCUMENTED[name].__doc__ or "")


def test_every_public_function_has_an_example_that_uses_it():
    assert len(FUNCTIONS) > 100
    assert [name for name in FUNCTIONS if not any(f"ct.{name}" in e.source for e in examples_of(name))] == []


@pytest.mark.parametrize("name", IN_KERNEL)
def test_a_kernel_prints_what_its_example_says(name, backend, capsys):
    lines = []
    for example in examples_of(name):
        is_silent = not example.want or example.source.startswith("ct.print")
        is_shown = isinstance(ast.parse(example.source).body[0], ast.Expr) and not is_silent
        lines.append(f"print(({example.source.strip()}))" if is_shown else example.source.rstrip())
    kernel = kernel_from("out, vector, matrix", "\n".join(lines))
    out = ct.partition(np.zeros(3, np.int32), (4,))
    kernel(out, np.arange(8, dtype=np.int32), np.arange(16, dtype=np.int32).reshape(4, 4))
    assert capsys.readouterr().out == "".join(example.want for example in examples_of(name))


@pytest.mark.parametrize("name", ON_HOST)
def test_a_host_example_passes_as_a_doctest(name, backend):
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, {"ct": ct, "np": np}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed
