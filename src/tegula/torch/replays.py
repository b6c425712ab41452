"""Replays the launches of a small call that a layer keeps making, as it does for each decoded token.

Between two such calls the weights sweep Python's code out of the caches, and an op's way through the
dispatcher then takes longer than its kernel. A replay costs a copy in, one native call and a copy out.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tegula.dispatch import Op, profiling
from tegula.runtime.graph import CaptureError, capture
from tegula.runtime.signature_key import call_key
from tegula.torch.calls import PLAIN, attempt, is_observed, wants_gradients
from tegula.torch.packed import PackedTensor

_SLOT = "_tegula_replay"
_MOST_INPUTS, _MOST_OUTPUTS = 1 << 13, 1 << 18
_REPEATS = 4
"""Recording costs about as much as so many calls."""


class _Slot:
    """A layer's one recording, and the form of call that may earn the next."""

    def __init__(self) -> None:
        self.key: bytes | None = None
        self.candidate: bytes | None = None
        self.repeats = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, ()

    def record(self, key: bytes, op: Op, inputs: tuple[Tensor, ...], constants: list[Any], kept: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():
            buffers = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            try:
                with capture() as graph:
                    result = op(*buffers, *constants)
            except CaptureError:
                return
        self.key, self.buffers, self.graph, self.result, self.kept = key, buffers, graph, result, kept


def run(module: nn.Module, op: Op, inputs: tuple[Tensor, ...], *constants: Any) -> Any:
    """Like `attempt`. `inputs` are copied for each call, and `constants` are read where they lie."""
    if is_dynamo_compiling() or inputs[0].numel() > _MOST_INPUTS or profiling.active or is_observed():
        return attempt(op, *inputs, *constants)
    values, addresses = [], []
    for value in constants:
        if type(value) in PLAIN:
            addresses.append(value.data_ptr())
        elif type(value) is PackedTensor and value.description and not value.transposed:
            value = value.packed
        elif isinstance(value, Tensor):
            return attempt(op, *inputs, *constants)
        values.append(value)
    # The key holds these objects by address, so a recording keeps them.
    kept = op.definition.generation, op.circumstances()
    key = call_key((inputs, *values, *addresses, kept))
    if key is None or wants_gradients(*inputs, *constants):
        return attempt(op, *inputs, *constants)
    # Taking the slot out keeps other threads away from its buffers.
    state = module.__dict__
    slot = state.pop(_SLOT, None) or _Slot()
    if key == slot.key:
        for buffer, x in zip(slot.buffers, inputs, strict=True):
            buffer.copy_(x)
        slot.graph.replay()
        result = slot.result.clone()
    else:
        result = attempt(op, *inputs, *constants)
        slot.candidate, slot.repeats = key, slot.repeats + 1 if key == slot.candidate else 1
        if slot.repeats == _REPEATS and result is not None and result.numel() <= _MOST_OUTPUTS:
            slot.record(key, op, inputs, values, (kept, values))
    state[_SLOT] = slot
    return result


def forget(module: nn.Module) -> None:
    """A recording keeps the memory of the weights that it reads."""
    vars(module).pop(_SLOT, None)
