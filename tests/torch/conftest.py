import pytest
import torch
import transformers

from tegula.torch import gains

transformers.logging.disable_progress_bar()


@pytest.fixture
def everywhere(monkeypatch):
    """Small layers would stay with torch."""
    monkeypatch.setattr(gains, "is_demanded", lambda: True)


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def compiler():
    """It traces as the default one does, but generates no C++."""
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
