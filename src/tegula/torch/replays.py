"""Replays the launches of a small call that a layer keeps making, as it does for each decoded token.

Between two such calls the weights sweep Python's code out of the caches, and an op's way through the
dispatcher then takes longer than its kernel. A replay costs a copy in, one native call and a copy out.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

import tegula.tile as ct
from tegula.dispatch import Op, profiling
from tegula.runtime.graph import CaptureError, capture
from tegula.runtime.signature_key import call_key
from tegula.torch.calls import PLAIN, attempt, is_observed, wants_gradients
from tegula.torch.packed import is_packed

_SLOT = "_tegula_replay"
_MOST_INPUTS, _MOST_OUTPUTS = 1 << 13, 1 << 18
_SHIFT_WIDTH = 1024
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

    def record(self, key: bytes, op: Op, x: Tensor, constants: list[Any], offset: float, kept: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():
            buffer = x.clone(memory_format=torch.contiguous_format)
            try:
                with capture() as graph:
                    if offset:
                        weight = constants[0].detach()
                        constants = [_shifted(weight, offset), *constants[1:]]
                        _shift(ct.partition(constants[0], _SHIFT_WIDTH), weight, offset)
                    result = op(buffer, *constants)
            except CaptureError:
                return
        self.key, self.buffer, self.replay, self.result, self.kept = key, buffer, graph.replay, result, kept


@ct.kernel
def _shift(out: ct.Partition, weight: ct.Array, offset: ct.Constant[float]) -> None:
    out.store(ct.load(weight, out.index, out.tile_shape).astype(out.dtype) + offset)


def _shifted(weight: Tensor, offset: float) -> Tensor:
    return (weight if weight.itemsize > 2 else weight.float()) + offset


def _attempt(op: Op, x: Tensor, constants: tuple[Any, ...], offset: float) -> Any:
    return (
        attempt(op, x, _shifted(constants[0], offset), *constants[1:])
        if offset
        else attempt(op, x, *constants)
    )


def run(module: nn.Module, op: Op, x: Tensor, constants: tuple[Any, ...], offset: float = 0.0) -> Any:
    """Like `attempt(op, x, *constants)`, with `offset` added to the first constant, which is the weight."""
    if is_dynamo_compiling() or x.numel() > _MOST_INPUTS or profiling.active or is_observed():
        return _attempt(op, x, constants, offset)
    # The key holds objects by address, so a recording keeps them.
    form = [x, offset, op.definition.generation, op.circumstances()]
    for value in constants:
        if type(value) in PLAIN and value.layout is torch.strided:
            form += value, value.data_ptr()
        elif not isinstance(value, Tensor):
            form.append(value)
        elif is_packed(value) and not value.transposed and not offset:
            form.append(value.packed)
        else:
            return _attempt(op, x, constants, offset)
    key = call_key(tuple(form))
    if key is None or wants_gradients(x, *constants):
        return _attempt(op, x, constants, offset)
    # Taking the slot out keeps other threads away from its buffers.
    state = module.__dict__
    slot = state.pop(_SLOT, None) or _Slot()
    if key == slot.key:
        slot.buffer.copy_(x)
        slot.replay()
        result = slot.result.clone()
    else:
        result = _attempt(op, x, constants, offset)
        slot.candidate, slot.repeats = key, slot.repeats + 1 if key == slot.candidate else 1
        if slot.repeats == _REPEATS and result is not None and result.numel() <= _MOST_OUTPUTS:
            values = [value.packed if is_packed(value) else value for value in constants]
            slot.record(key, op, x, values, offset, form[1:])
    state[_SLOT] = slot
    return result


def forget(module: nn.Module) -> None:
    """A recording keeps the memory of the weights that it reads."""
    vars(module).pop(_SLOT, None)
