import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
    import concurrent.futures
    from tegula import ops
    assert not getattr(sys, "_is_gil_enabled", bool)() or not os.environ.get("HAS_NO_GIL")
    sys.setswitchinterval(1e-5)
    tegula.set_num_threads(2)
    add, GAIN, start = adder(5), 2, threading.Barrier(4)

    @ct.kernel
    def fill(out):
        out.store(GAIN)

    def work(number):
        x = np.random.default_rng(number).standard_normal((4 if number % 2 else 512, 64), np.float32)
        expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        start.wait()
        for step in range(int(sys.argv[1])):
            assert np.allclose(ops.softmax(x), expected, 1e-5, 0)
            check(add)
            fill(ct.partition(out := np.zeros(3, np.int32), 2))
            assert out.tolist() == [2] * 3
            if step % 50 == number:
                with tegula.capture() as graph:
                    y = ops.softmax(x)
                y[:] = 0
                graph.replay()
                assert np.allclose(y, expected, 1e-5, 0)
            if step % 500 == 100 * number:
                tegula.cache.evict(add)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    from tegula.runtime import native
    assert native.runtime().state[native.state.CAPTURES] == 0
"""


def test_four_threads_launch_call_capture_and_evict(python):
    python(SCRIPT, 300)


@pytest.mark.full
def test_they_also_do_without_the_gil(python, need, tmp_path, monkeypatch):
    home = tmp_path / "python"
    packages = ["python-freethreading=3.14", "pip"]
    subprocess.run(
        [need.program("micromamba"), "create", "-qyp", home, "-c", "conda-forge", *packages], check=True
    )
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    subprocess.run(
        [home / "bin/python", "-m", "pip", "install", "--only-binary=:all:", *requirements], check=True
    )
    monkeypatch.setattr(sys, "executable", os.fspath(home / "bin/python"))
    python(SCRIPT, 5000, HAS_NO_GIL=1)
