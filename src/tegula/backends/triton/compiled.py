"""Compiles generated source for a GPU, which need not be present."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction

from tegula.backends.device import DeviceError
from tegula.backends.triton.source import Source

ALIGNMENT = 16


class GpuTarget(NamedTuple):
    architecture: str
    """Such as `sm_90` or `gfx942`."""
    shared_bytes: int
    warp_size: int = 32

    @property
    def vendor(self) -> str:
        return "nvidia" if self.architecture.startswith("sm_") else "amd"


class _Compiling:
    """`triton.jit` would give an interpreted function under TRITON_INTERPRET."""

    jit = JITFunction


def aligned(source: Source, arguments: Sequence[Any]) -> tuple[bool, ...]:
    """Which addresses and integers are multiples of 16. Wide loads and asynchronous copies need to know."""
    return tuple(
        parameter.slot is not None and type(argument) is int and argument % ALIGNMENT == 0
        for parameter, argument in zip(source.parameters, arguments, strict=True)
    )


def build(source: Source, hints: Sequence[bool], target: GpuTarget) -> Any:
    """Triton's compiled kernel, with as many turns' loads in flight as shared memory has room for."""
    _require_shared(source, source.dot_bytes, target)
    function = source.define(triton=_Compiling, tl=tl, libdevice=libdevice)
    signature = {parameter.name: parameter.signature for parameter in source.parameters}
    attributes = {(place,): [["tt.divisibility", ALIGNMENT]] for place, hint in enumerate(hints) if hint}
    options = {"num_warps": source.warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    if target.vendor == "nvidia":
        gpu, most = GPUTarget("cuda", int(target.architecture.removeprefix("sm_")), target.warp_size), 3
        options["enable_reflect_ftz"] = False
    else:
        gpu, most = GPUTarget("hip", target.architecture, target.warp_size), 2
    for stages in range(most, 0, -1):
        try:
            kernel = triton.compile(
                ASTSource(function, signature, attrs=attributes), gpu, options | {"num_stages": stages}
            )
        except Exception as error:
            raise DeviceError(
                f"Triton {triton.__version__} cannot compile {source.name} for {target.architecture}: {error}"
            ) from error
        if kernel.metadata.shared <= target.shared_bytes:
            break
    _require_shared(source, kernel.metadata.shared, target)
    return kernel


def _require_shared(source: Source, nbytes: int, target: GpuTarget) -> None:
    if nbytes > target.shared_bytes:
        raise DeviceError(
            f"{source.name} needs {nbytes} bytes of shared memory, but a block on {target.architecture} "
            f"has {target.shared_bytes}; use smaller tiles"
        )
