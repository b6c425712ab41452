"""Registers our attention, experts and quantizer with transformers as soon as both are loaded.

A checkpoint or a pickle may name them before any call of ours, and importing transformers here would
cost seconds to those who want only the ops.
"""

import contextlib
import importlib
import importlib.util
import sys
from typing import Any

_HOST = "transformers.modeling_utils"


def loaded() -> dict[str, Any]:
    """Our modules by name, or none while no model of transformers can exist."""
    names = ("attention", "experts", "quantizer") if sys.modules.get(_HOST) else ()
    return {name: importlib.import_module(f"tegula.torch.{name}") for name in names}


def _register() -> None:
    # A transformers that is too old must still import. `accelerate` then raises this error.
    with contextlib.suppress(ImportError):
        loaded()


class _Watcher:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name != _HOST or self not in sys.meta_path:
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            _register()

        spec.loader.exec_module = execute_and_register
        return spec


def watch() -> None:
    if _HOST in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())
