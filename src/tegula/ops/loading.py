"""Tile code for reading matrices out of arrays with more axes."""

from typing import Any

import tegula.tile as ct


def matrix(array: ct.Array, index: tuple[Any, ...], shape: tuple[int, ...], axes: tuple[int, int]) -> ct.Tile:
    """A tile of `shape` along two of the axes, in rising order. It is padded with zeros."""
    sizes = tuple([shape[axes.index(axis)] if axis in axes else 1 for axis in range(array.ndim)])
    return ct.load(array, index, sizes, padding_mode=ct.PaddingMode.ZERO).reshape(shape)
