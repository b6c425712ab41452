"""Undoes what mlx-lm changes when it converts a model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tegula.checkpoints.tensors import Tensor, Values, subtract_one
from tegula.errors import CheckpointError
from tegula.quant import PackedWeight

_EXPERTS = re.compile(r"(.*)\.switch_mlp\.(gate|down)_proj\.weight")
_FILTERS = re.compile(r"(conv_?1d|\.conv\.conv)\.weight$")
_SHIFTED_FAMILIES = ("qwen3_next", "qwen3_5")
_SHIFTED_NORMS = re.compile(
    r"(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight$"
)
_GPT2_MATRICES = re.compile(r"\.c_(attn|proj|fc)\.weight$")
_FOLDED_FAMILIES = ("falcon_h1", "step3p5")
"""Constants of theirs are folded into weights that keep their names."""


def restored(stored: Mapping[str, Tensor], config: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """Under transformers' names. A tensor that mlx-lm names in some other way keeps its name."""
    family = str(config.get("model_type"))
    if family in _FOLDED_FAMILIES:
        raise CheckpointError(f"{path}: Tegula cannot undo what mlx-lm does to the weights of {family}")
    tensors, filters = dict(stored), [x for name, x in stored.items() if _FILTERS.search(name)]
    for name, tensor in stored.items():
        if match := _EXPERTS.fullmatch(name):
            if match[2] == "down":
                tensors[f"{match[1]}.experts.down_proj"] = tensors.pop(name)
            elif up := tensors.pop(f"{match[1]}.switch_mlp.up_proj.weight", None):
                tensors[f"{match[1]}.experts.gate_up_proj"] = replace(tensors.pop(name), appended=up)
        elif _FILTERS.search(name):
            tensors[name] = tensor.edited(_taps_last)
        elif family.startswith(_SHIFTED_FAMILIES) and _SHIFTED_NORMS.search(name):
            tensors[name] = tensor.edited(partial(_unshifted, filters))
        elif family == "gpt2":
            del tensors[name]
            edits = [_inputs_first] if _GPT2_MATRICES.search(name) else []
            tensors[re.sub(r"^model\.", "transformer.", name)] = tensor.edited(*edits)
    return tensors


def _unshifted(filters: list[Tensor], values: Values) -> Values:
    """mlx-lm adds the 1 when it turns the filters, and tells by their shape whether it has."""
    is_turned = all(each.checkpoint.shape_of(each.name)[-1:] == (1,) for each in filters)
    return subtract_one(values) if is_turned else values


def _taps_last(values: Values) -> Values:
    """MLX keeps filters as `[out, taps, in]`. All of these have one input channel."""
    if isinstance(values, PackedWeight) or values.ndim != 3 or values.shape[2] != 1:
        return values
    return values.reshape(len(values), 1, -1)


def _inputs_first(values: Values) -> Values:
    """A packed weight is always `[N, K]`."""
    return values if isinstance(values, PackedWeight) else np.ascontiguousarray(values.T)
