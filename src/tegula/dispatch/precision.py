"""What a kernel promises about its results."""

from dataclasses import dataclass
from typing import Literal

BOUNDS = {"max_relative": "relative error", "max_ulp": "error in ULPs", "max_absolute": "absolute error"}


@dataclass(frozen=True, kw_only=True)
class Precision:
    """An audited guarantee, which `tegula verify` tests. A bound that is None is no promise."""

    max_relative: float | None = None
    """Relative L2 error, before the output is rounded to its dtype."""
    max_ulp: float | None = None
    max_absolute: float | None = None
    bit_stable: bool = False
    """The same call gives the same bits on the same hardware and thread count."""
    invariant: bool = False
    """A row's bits depend neither on the thread count nor on the other rows of the batch."""
    accumulate: Literal["float32", "float64"] = "float32"
    notes: str = ""
    audited: bool = True

    def __str__(self) -> str:
        if not self.audited:
            return "not audited"
        bounds = [
            f"{label} <= {getattr(self, name):g}"
            for name, label in BOUNDS.items()
            if getattr(self, name) is not None
        ]
        stability = ["invariant"] if self.invariant else ["bit-stable"] if self.bit_stable else []
        return ", ".join((bounds or ["audited, no bound"]) + stability)


NOT_AUDITED = Precision(audited=False)
