import os
import subprocess
import sys
from pathlib import Path

import pytest

from tegula.backends.device import DeviceError
from tegula.backends.triton import open_device


def test_arguments_grid_and_stream_reach_the_driver_through_tritons_launcher(need, tmp_path):
    need.module("triton"), need.program("gcc")
    if need.module("torch").cuda.is_available():
        pytest.skip("the other tests launch on the real driver")
    command = [sys.executable, "-m", "backends.triton.mock_gpu", tmp_path]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "sm_90 3\n", done.stderr


def test_the_interpreter_is_opened_only_when_it_is_asked_for(need, monkeypatch):
    need.module("triton")
    monkeypatch.setattr(need.module("torch").cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(DeviceError, match="finds no CUDA or ROCm GPU"):
        open_device(allow_software=False)
    assert open_device(allow_software=True).adapter.is_software
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert open_device(allow_software=False).adapter.is_software


def test_an_old_triton_is_refused(need, monkeypatch):
    monkeypatch.setattr(need.module("triton"), "__version__", "3.5.1")
    with pytest.raises(DeviceError, match=r"needs Triton 3\.6 or later, not 3\.5\.1"):
        open_device(allow_software=True)
