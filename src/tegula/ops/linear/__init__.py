"""`linear`: its contract, then its kernels for float weights and for quantized ones."""

from tegula.ops.linear import floats, integers
from tegula.ops.linear.contract import linear

__all__ = ["floats", "integers", "linear"]
