import shutil

import pytest
from llm import tiny


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    return tiny.save(tiny.make(), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(saved_llama, tmp_path):
    """`tiny.make()`, in files that the test may change."""
    return shutil.copytree(saved_llama, tmp_path / "model")
