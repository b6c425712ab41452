import dataclasses
import functools

import pytest

from tegula.backends.wgpu import open_device
from tegula.backends.wgpu.device import WgpuDevice
from tegula.runtime import devices


@functools.cache
def _without_features():
    return devices.Queue("wgpu", open_device(allow_software=True, features=()))


@pytest.fixture
def wgpu(need, monkeypatch):
    """Launches go to wgpu, with every optional feature that its adapter has. Gives the device."""
    monkeypatch.setenv("TEGULA_BACKEND", "wgpu")
    return need.device("wgpu").device


@pytest.fixture(params=["features", "plain"])
def backend(request, wgpu, monkeypatch):
    if request.param == "plain":
        monkeypatch.setitem(devices.opened, "wgpu", _without_features())
    return "wgpu"


@pytest.fixture
def limited(wgpu, monkeypatch):
    """`limited(**changes)` sends launches to the same adapter, with a changed `ShaderTarget`."""

    def make(**changes):
        device = WgpuDevice(wgpu.native, wgpu.adapter, dataclasses.replace(wgpu.target, **changes))
        monkeypatch.setitem(devices.opened, "wgpu", devices.Queue("wgpu", device))
        return device

    return make
