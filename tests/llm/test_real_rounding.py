"""What the command line's rounded activations cost SmolLM2. Run with `-s` to see the figures."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tegula.cli import models

pytestmark = pytest.mark.full

HERE = Path(__file__).parent


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout.strip()


def made(name):
    return run(sys.executable, HERE.parents[1] / "tools" / "convert_models.py", name)


def divergence(exact, logits):
    """The mean Kullback-Leibler divergence of the next token's distribution."""
    p, q = (each.astype(np.float64) - each.max(1, keepdims=True) for each in (exact, logits))
    p, q = (each - np.log(np.exp(each).sum(1, keepdims=True)) for each in (p, q))
    return (np.exp(p) * (p - q)).sum(1).mean()


@functools.cache
def measured(source, quantize=None):
    """A page's ids, its logits under --exact, and the divergence without."""
    with models.loaded(source, quantize, exact=True) as model:
        ids = model.text.encode((HERE / "page.txt").read_text(), chat=False)
        exact = model.logits(ids)
    with models.loaded(source, quantize, exact=False) as model:
        return ids, exact, divergence(exact, model.logits(ids))


@pytest.mark.parametrize("kind", ["q4_0", "q4_k_m", "q8_0"])
def test_generate_is_no_further_from_exact_than_llama_cpp(kind, tmp_path):
    ids, exact, ours = measured(path := made(f"smol135-{kind}.gguf"))
    run(made("llama-python"), HERE / "llama_cpp_scores.py", path, tmp_path / "scores.npy", *ids)
    theirs = divergence(exact, np.load(tmp_path / "scores.npy"))
    print(f"\n{kind}: {ours:.5f}, llama.cpp {theirs:.5f}")
    assert 0 < ours <= theirs < 0.01


@pytest.mark.parametrize("source", ["smol135-nf4", "--quantize"])
def test_nf4_is_no_further_than_q4_0(source):
    if source == "--quantize":
        nf4, q4_0 = (measured("HuggingFaceTB/SmolLM2-135M-Instruct", name)[2] for name in ("nf4", "q4_0"))
    else:
        nf4, q4_0 = (measured(made(name))[2] for name in (source, "smol135-q4_0.gguf"))
    print(f"\n{source}: nf4 {nf4:.5f}, q4_0 {q4_0:.5f}")
    assert 0 < nf4 <= q4_0
