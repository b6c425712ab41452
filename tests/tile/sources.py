"""Makes kernels from text, for tests that generate or tabulate them."""

import itertools
import linecache
import math
import textwrap

import numpy as np

import tegula.tile as ct

_numbers = itertools.count()


def execute(text, names):
    """Runs `text` as a notebook runs a cell: with its source in `linecache`."""
    file = f"<cell {next(_numbers)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    exec(compile(text, file, "exec"), names)
    return names


def function_from(parameters, body, **names):
    """The body starts on line 2."""
    text = f"def function({parameters}):\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    return execute(text, {"ct": ct, "np": np, "math": math, "__name__": "cell"} | names)["function"]


def kernel_from(parameters, body, **options):
    return ct.kernel(**options)(function_from(parameters, body))


def run(kernel, *arguments, grid=(1,)):
    ct.launch(None, grid, kernel, arguments)
