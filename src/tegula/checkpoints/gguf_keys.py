"""Reads the keys of a GGUF file, and refuses those that were left unread."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from tegula.checkpoints.model_files import unapplied
from tegula.checkpoints.tensors import floats
from tegula.compiler.semantics import Array
from tegula.errors import CheckpointError
from tegula.quant import Checkpoint

MAX_LAYERS = 4096
_REQUIRED: Any = object()
_HARMLESS = (
    "vocab_size",  # The embedding has it.
    "pooling_type",  # It is for embeddings, not for logits.
    "tensor_data_layout",
    "expert_feed_forward_length",  # Without experts.
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",  # Without a scaling that uses it.
)
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "rope.scaling.yarn_ext_factor": (1,),
}
"""The values at which a key changes nothing."""
_MATHS_PREFIXES = ("adapter.", "prism.", "xielu.")
"""Outside the architecture's own keys, llama.cpp computes with only these. The rest describe the file."""


class Keys:
    """Keys are named without the architecture's prefix."""

    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.checkpoint, self.path, self._prefix = checkpoint, checkpoint.path, f"{architecture}."
        self._read: set[str] = set()
        self.tensors: set[str] = set()
        """The tensors that have been read as settings."""

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if (value := self.checkpoint.metadata.get(self._prefix + key, default)) is _REQUIRED:
            raise CheckpointError(f"{self.path} lacks {self._prefix}{key}")
        return value

    def refusal(self, key: str) -> CheckpointError:
        return unapplied(self.path, self._prefix + key, self.get(key, None))

    def _invalid(self, key: str, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path}: {self._prefix}{key} must be {wanted}, got {self.get(key)!r:.60}"
        )

    def count(self, key: str, default: Any = _REQUIRED, *, least: int = 1, most: int = 2**31 - 1) -> int:
        """A list that has the same count for every layer will do."""
        value = self.get(key, default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if self._prefix + key in self.checkpoint.metadata and not (
            type(value) is int and least <= value <= most
        ):
            raise self._invalid(key, f"one whole number from {least} to {most}")
        return int(value)

    def counts(self, key: str, layers: int, default: Any = _REQUIRED) -> list[int]:
        """One for each layer, from a list or from a single value."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) != layers or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self._invalid(key, f"a whole number, or a list of {layers}")
        return values

    def number(self, key: str, default: float, *, may_be_zero: bool = False) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not (0 < value < math.inf or (may_be_zero and value == 0)):
            raise self._invalid(key, "a positive number")
        return float(value)

    def choice(self, key: str, known: Collection[Any]) -> Any:
        """The first of the known values is the default."""
        if (value := self.get(key, next(iter(known)))) not in list(known):
            raise self.refusal(key)
        return value

    def expect(self, key: str, value: float) -> None:
        """For a key that the model has no setting for, but one value of which it computes."""
        if type(found := self.get(key, value)) not in (int, float, bool) or not math.isclose(
            found, value, rel_tol=1e-6
        ):
            raise self.refusal(key)

    def has_tensor(self, *names: str) -> bool:
        """Whether any layer has one of these."""
        return any(name.split(".", 2)[-1] in names for name in self.checkpoint if name.startswith("blk."))

    def vector(self, name: str, size: int) -> Array | None:
        """A tensor that holds positive settings."""
        if name not in self.checkpoint:
            return None
        self.tensors.add(name)
        if (
            self.checkpoint.shape_of(name) != (size,)
            or not ((values := floats(self.checkpoint[name])) > 0).all()
        ):
            raise CheckpointError(f"{self.path}: tensor {name!r} must hold {size} positive numbers")
        return values

    def window(self, default: int = 0) -> int | None:
        """None if every query sees all the keys before it."""
        window = self.count("attention.sliding_window", default, least=0)
        return window if 0 < window < self.count("context_length") else None

    def refuse_unread(self) -> None:
        if (key := "attention.sliding_window") not in self._read and self.get(key, 0) and self.window():
            raise self.refusal(key)
        for name, value in self.checkpoint.metadata.items():
            key = name.removeprefix(self._prefix)
            if name.startswith(_MATHS_PREFIXES) or not (
                key == name or key in self._read or key in _HARMLESS or value in _NEUTRAL.get(key, ())
            ):
                raise unapplied(self.path, name, value)
