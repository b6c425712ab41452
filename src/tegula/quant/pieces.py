"""Cuts packed weights apart and joins them, without changing a single weight."""

from collections.abc import Sequence

import numpy as np

from tegula.compiler.semantics import Array
from tegula.errors import ArgumentError
from tegula.quant.layout import Parts
from tegula.quant.make import concatenate
from tegula.quant.weight import PackedSpec, PackedWeight, assemble


def _matrices(weight: PackedWeight) -> list[PackedWeight]:
    return [weight[index] for index in range(weight.shape[0])] if len(weight.shape) == 3 else [weight]


def _rebuilt(weight: PackedWeight, shape: tuple[int, ...], parts: Parts, rows: Array | None) -> PackedWeight:
    format = weight.spec.description
    # A block of NF4 may run on into the next row, which is no longer the same.
    group = format.run(weight.shape[-1]) if weight.shape[-1] % format.group else format.group
    kept = weight.remainder.items() if format.remainder_by_rows and rows is not None else ()
    return assemble(
        PackedSpec(shape, weight.format, group_size=group),
        lambda start, stop: Parts(*(None if x is None else x[start:stop] for x in parts)),  # type: ignore[arg-type]
        {name: array[rows] for name, array in kept},
    )


def take_rows(weight: PackedWeight, rows: Array) -> PackedWeight:
    parts = Parts(*(None if x is None else x[rows] for x in weight.parts(0, weight.shape[0])))  # type: ignore[arg-type]
    return _rebuilt(weight, (len(rows), weight.shape[1]), parts, rows)


def column_step(weight: PackedWeight) -> int:
    """How many columns share scales, and so cannot be parted."""
    super_group = weight.layout.super_group if weight.layout else 0
    return super_group or weight.spec.description.run(weight.shape[-1])


def take_columns(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    rows, depth = weight.shape
    if start % (step := column_step(weight)) or stop % step:
        raise ArgumentError(
            f"a {weight.format} weight of shape {weight.shape} cannot be cut from column {start} to {stop}: "
            f"its groups have {step} columns"
        )
    cut = (
        None if x is None else x[:, x.shape[1] * start // depth : x.shape[1] * stop // depth]
        for x in weight.parts(0, rows)
    )
    return _rebuilt(weight, (rows, stop - start), Parts(*cut), None)  # type: ignore[arg-type]


def stack(weights: Sequence[PackedWeight]) -> PackedWeight | None:
    """None unless the matrices are alike."""
    first, format = weights[0], weights[0].spec.description
    kinds = {(w.spec, *(None if x is None else x.dtype for x in w.fields)) for w in weights}
    if len(kinds) > 1 or len(first.shape) != 2:
        return None
    spec = PackedSpec((len(weights), *first.shape), first.format, group_size=format.cut_at(first.shape))
    columns = zip(*(weight.fields for weight in weights), strict=True)
    fields = [None if same[0] is None else np.stack(same) for same in columns]
    kept = set.intersection(*(set(w.remainder) for w in weights)) if format.remainder_by_rows else ()
    return PackedWeight(spec, fields, {name: np.stack([w.remainder[name] for w in weights]) for name in kept})


def join_rows(weights: Sequence[PackedWeight]) -> PackedWeight | None:
    """Joins matrices, or stacks of them, along N. None unless they are alike."""
    if len({weight.shape[:-2] for weight in weights}) > 1:
        return None
    joined = [concatenate(same) for same in zip(*map(_matrices, weights), strict=True)]
    whole = [matrix for matrix in joined if matrix is not None]
    if len(whole) < len(joined):
        return None
    return stack(whole) if len(weights[0].shape) == 3 else whole[0]
