"""The ways in which an op runs on the shards of its arguments, each rank on its own."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

PARTIAL: Literal["partial"] = "partial"
"""In place of an axis: each rank holds a term of a sum."""

Placement = int | Literal["partial"]
Way = tuple[Placement, Mapping[str, Placement]]
"""The sharded axis of the results, and that of each argument that is not replicated."""

Sharding = Callable[[Mapping[str, Any], int], Iterable[Way]]
"""A function of the described arguments and the number of ranks."""


def along(*roles: str, whole: int) -> Sharding:
    """For an op that treats all but the last `whole` axes of these arguments one element at a time."""
    return lambda given, ranks: (
        (axis, dict.fromkeys(roles, axis)) for axis in range(given[roles[0]].ndim - whole)
    )
