import shutil

import pytest
from llm import tiny
from mock_hub import hub  # noqa: F401

from tegula import llm
from tegula.quant import stored
from tegula.torch import from_pretrained


@pytest.fixture(params=["llm", "torch"])
def logits_of(request):
    """Loads a checkpoint with one of the two loaders, and gives its logits."""
    if request.param == "llm":
        return lambda path: llm.load(path).logits(tiny.IDS)
    return lambda path: tiny.logits(from_pretrained(path))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return tiny.save(tiny.make(), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(saved, tmp_path):
    """`tiny.make()`, in files that the test may change."""
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture
def no_reads(monkeypatch):
    """Fails the test if a loader starts on the weights."""
    import transformers

    def fail(*_, **__):
        pytest.fail("a weight was read")

    monkeypatch.setattr(stored.Stored, "read", fail)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", fail)
