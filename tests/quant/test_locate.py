import fnmatch
import importlib
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from tegula.errors import CheckpointError
from tegula.quant import locate as locating
from tegula.quant.locate import locate


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the hub's client. Set `files` to the repository's."""

    def snapshot_download(repository, allow_patterns, tqdm_class):
        if not hub.files:
            raise OSError("404 Not Found\nand much more")
        for name in tqdm_class(hub.files, desc="Fetching", disable=False, mininterval=0):
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (tmp_path / name).touch()
        return str(tmp_path)

    hub = SimpleNamespace(files=[])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: hub.files)
    monkeypatch.chdir(tmp_path)
    return hub


def test_only_config_tokenizer_and_weights_are_downloaded(hub):
    wanted = {"config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"}
    hub.files = [*wanted, "modeling.py", "pytorch_model.bin", "onnx/model.safetensors", "m.gguf"]
    assert {file.name for file in locate("owner/model").iterdir()} == wanted


def test_a_repositorys_only_gguf_is_downloaded_with_its_shards(hub):
    hub.files = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    assert locate("owner/model").name == hub.files[0]
    assert all(Path(name).exists() for name in hub.files)


def test_one_of_several_ggufs_must_be_named(hub):
    hub.files = ["a.gguf", "b.gguf"]
    with pytest.raises(CheckpointError, match=r"add one to its name: a\.gguf, b\.gguf"):
        locate("owner/model")
    assert locate("owner/model/b.gguf").name == "b.gguf"
    assert not Path("a.gguf").exists()


@pytest.mark.parametrize(("quiet_seconds", "is_drawn"), [(1e9, False), (-1, True)])
def test_only_a_download_that_takes_a_while_draws_a_bar(hub, monkeypatch, capsys, quiet_seconds, is_drawn):
    monkeypatch.setattr(locating, "_QUIET_SECONDS", quiet_seconds)
    # Tests that use transformers turn all bars off.
    bars = importlib.import_module("huggingface_hub.utils.tqdm")
    monkeypatch.setattr(bars, "are_progress_bars_disabled", lambda name=None: False)
    hub.files = ["config.json", "model.safetensors"]
    locate("owner/model")
    assert ("Fetching" in capsys.readouterr().err) == is_drawn


def test_a_hub_failure_is_one_line(hub):
    with pytest.raises(CheckpointError, match=r"owner/model does not exist here.*404 Not Found$"):
        locate("owner/model")


@pytest.mark.parametrize("name", ["", "m", "./a/b", "a/b/c", "a/m.gguf", "models/m", Path("owner/model")])
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, name):
    Path("models").mkdir()
    with pytest.raises(CheckpointError, match="does not exist, and is not a hub name"):
        locate(name)
