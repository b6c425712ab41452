import pytest
from devices.fake import Device

from tegula.dispatch import registry
from tegula.runtime import devices


@pytest.fixture
def install(monkeypatch):
    """Puts a device in place of a back end's own, for one test."""

    def put(device):
        monkeypatch.setitem(devices.opened, device.name, devices.Queue(device.name, device))
        registry.invalidate()
        return device

    yield put
    registry.invalidate()


@pytest.fixture
def fake(install):
    return install(Device("wgpu"))
