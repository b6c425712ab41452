"""Turns what a user typed into a local file or folder."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import Any

from tegula.errors import CheckpointError

HUB_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "model*.safetensors",
    "model.safetensors.index.json",
)
_QUIET_SECONDS = 1.0
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:[/:](\w[\w./-]*\.gguf))?", re.ASCII)
_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


def locate(source: str | os.PathLike[str]) -> Path:
    """Links are not followed, since the hub's cache links to files without names."""
    text = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if text and os.path.exists(path):
        return _sole_gguf(path) if path.is_dir() and not any(path.glob("*.safetensors")) else path
    name = _HUB_NAME.fullmatch(text) if isinstance(source, str) else None
    if not name or name[1].endswith((".gguf", ".safetensors")) or os.path.isdir(text.partition("/")[0]):
        raise CheckpointError(f"{text or repr(text)} does not exist, and is not a hub name like owner/model")
    return _download(name[1], name[2])


def _only(ggufs: list[str], where: object) -> str | None:
    """A set of shards counts as its first."""
    choices = sorted({_SHARD.sub(r"-00001\1", name) for name in ggufs})
    if len(choices) > 1:
        raise CheckpointError(f"{where} has several GGUF files, so add one to its name: {', '.join(choices)}")
    return choices[0] if choices else None


def _sole_gguf(folder: Path) -> Path:
    return folder / (_only([file.name for file in folder.glob("*.gguf")], folder) or "")


def _snapshot(repository: str, patterns: list[str]) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    shown_from = time.monotonic() + _QUIET_SECONDS

    class LateBar(tqdm):
        """The client draws its bars even when every file is in its cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            self.is_shown = False
            super().__init__(*arguments, **options | {"leave": False})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> Any:
            self.is_shown = time.monotonic() > shown_from
            return super().update(n)

        def display(self, *arguments: Any, **options: Any) -> Any:
            return self.is_shown and super().display(*arguments, **options)

    return Path(hub.snapshot_download(repository, allow_patterns=patterns, tqdm_class=LateBar))


def _download(repository: str, file: str | None) -> Path:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise CheckpointError(
            f"{repository} does not exist here; to download it from the hub, install Tegula's `llm` extra"
        ) from None
    try:
        if file is None:
            folder = _snapshot(repository, list(HUB_FILES))
            if any(folder.glob("*.safetensors")):
                return folder
            if any(folder.glob("*.gguf")):
                return _sole_gguf(folder)
            file = _only(
                [name for name in hub.list_repo_files(repository) if name.endswith(".gguf")], repository
            )
            if file is None:
                raise CheckpointError(
                    f"{repository} has no .safetensors or .gguf weights; pickles are not read"
                )
        return _snapshot(repository, [_SHARD.sub(r"-*\1", file)]) / file
    except CheckpointError:
        raise
    except Exception as error:  # The client's errors have no common base, and change with its HTTP library.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{repository} does not exist here, and the hub did not give it: {reason}"
        ) from error
