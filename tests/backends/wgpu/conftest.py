import dataclasses
import functools
import random

import pytest

from tegula.backends.wgpu import open_device
from tegula.backends.wgpu.device import WgpuDevice
from tegula.runtime import devices


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each case compiles a shader, so a class's `sample` says how many run without --full and with it.

    On a real GPU, --full runs them all.
    """
    is_full, classes = config.getoption("--full"), {}
    for item in items:
        if hasattr(getattr(item, "cls", None), "sample") and not (is_full and config.getoption("--gpu")):
            classes.setdefault(item.cls, []).append(item)
    dropped = set()
    for owner, cases in classes.items():
        spare = max(0, len(cases) - owner.sample[is_full])
        dropped.update(random.Random(owner.__name__).sample(cases, spare))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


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
    """`limited(**changes)` sends launches to the same adapter, with a changed `Target`."""

    def make(**changes):
        device = WgpuDevice(wgpu.native, wgpu.adapter, dataclasses.replace(wgpu.target, **changes))
        monkeypatch.setitem(devices.opened, "wgpu", devices.Queue("wgpu", device))
        return device

    return make
