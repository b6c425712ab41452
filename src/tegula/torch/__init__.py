"""PyTorch and transformers: `torch.ops.tegula.*`, and one call that makes a model use them."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError('tegula.torch needs PyTorch: pip install ".[torch]"', name="torch")

from tegula.torch import interfaces, packed_rules  # noqa: F401
from tegula.torch.acceleration import accelerate, report, restore
from tegula.torch.findings import Entry, Report
from tegula.torch.packed import PackedTensor
from tegula.torch.parallel import split
from tegula.torch.quantizing import dequantize

if TYPE_CHECKING:
    from tegula.torch.compiler.backend import explain
    from tegula.torch.compiler.export import lower
    from tegula.torch.pretrained import from_pretrained
    from tegula.torch.quantizer import TegulaConfig

__all__ = [
    "Entry",
    "PackedTensor",
    "Report",
    "TegulaConfig",
    "accelerate",
    "dequantize",
    "explain",
    "from_pretrained",
    "lower",
    "report",
    "restore",
    "split",
]

# The first two need transformers, and the others torch's compiler, which is slow to import.
_HOMES = {"TegulaConfig": "quantizer", "from_pretrained": "pretrained"}
_HOMES |= {"explain": "compiler.backend", "lower": "compiler.export"}

interfaces.watch()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tegula.torch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tegula.torch.{_HOMES[name]}"), name)
