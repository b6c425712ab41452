import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
from dispatch.toys import Toy

from tegula.dispatch import overrides, registry, tuning
from tegula.runtime import timing


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Forgets the ops and override files that a test brings."""
    before = set(registry.all_definitions())
    registry.invalidate()
    monkeypatch.setattr(overrides, "_loaded", None)
    monkeypatch.setattr(overrides, "_default_files", {})
    yield
    for name in registry.definitions.keys() - before:
        del registry.definitions[name]
    registry.invalidate()


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def toy(own_cache, monkeypatch):
    """The op `double`, whose kernels take time only on a clock of its own."""
    toy = Toy()
    for module in (timing, tuning):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: toy.now))
    monkeypatch.setattr("tegula.dispatch.platforms.measure_roofline", lambda: Toy.ROOFLINE)
    return toy


@pytest.fixture
def python(tmp_path):
    """Runs a program in a new process, and gives what it printed."""

    def run(program, **variables):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(program))
        done = subprocess.run(
            [sys.executable, path], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
