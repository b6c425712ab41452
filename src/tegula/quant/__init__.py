"""Packed weight formats and their files."""

from tegula.quant.weight import PackedSpec, PackedWeight, pack, quantize

__all__ = ["PackedSpec", "PackedWeight", "pack", "quantize"]
