"""Opens a model, so that what is wrong with it shows before any weight is downloaded or read."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from tegula import quant
from tegula.checkpoints.folders import FolderModel
from tegula.checkpoints.gguf_model import GgufModel
from tegula.checkpoints.model_files import ModelFiles
from tegula.quant import Checkpoint
from tegula.quant.locate import Repository
from tegula.quant.previews import previews


def open_model(
    found: Path | Repository,
    check: Callable[[ModelFiles], object],
    architectures: Collection[str] | None = None,
) -> ModelFiles:
    """`check` sees the config and the headers of a model on the hub, and raises to stop its download.

    `architectures` limits those of GGUF.
    """

    def described(checkpoint: Checkpoint) -> ModelFiles:
        is_gguf = bool(checkpoint.metadata) or checkpoint.path.suffix.lower() == ".gguf"
        return GgufModel(checkpoint, architectures) if is_gguf else FolderModel(checkpoint)

    if isinstance(found, Repository):
        for preview in previews(found):
            check(described(preview))
        found = found.download()
    return described(quant.load(found))
