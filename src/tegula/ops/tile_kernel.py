"""What every built-in kernel declares alike."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from tegula import dispatch
from tegula.dispatch import Call, Cost, Op, Platform, Precision
from tegula.ops import gpu
from tegula.runtime.devices import GPUS

F = TypeVar("F", bound=Callable[..., Any])


def float32_rounding(*, invariant: bool, bound: float = 1e-5) -> Precision:
    notes = "float32 arithmetic, or float64 for float64 inputs"
    return Precision(max_relative=bound, bit_stable=True, invariant=invariant, notes=notes)


def register(
    op: Op, name: str, *, efficiency: float | Callable[[Call, Platform], float], **declarations: Any
) -> Callable[[F], F]:
    """The cost is the op's own, at the share of the roofline that this kernel reaches.

    The same function is registered for each GPU back end, with what `gpu` declares for it there.
    """
    least = op.definition.cost
    assert least is not None

    def cost_at(share: float | Callable[[Call, Platform], float]) -> Callable[[Call, Platform], Cost]:
        return lambda call, platform: dataclasses.replace(
            least(call), efficiency=share(call, platform) if callable(share) else share
        )

    cost, rows = cost_at(efficiency), {device: gpu.row_for(op.name, name, device) for device in GPUS}
    declarations["also_on"] = {
        device: gpu.declarations(row, declarations) | {"cost": cost_at(row.efficiency or efficiency)}
        for device, row in rows.items()
    }
    declarations.setdefault("regimes", op.definition.regimes)
    return dispatch.register(
        op, name=name, solution="tile", band="performant", capturable=True, cost=cost, **declarations
    )
