"""Gives a module new methods by moving it to a subclass of its own class.

It stays the same object, with its parameters, hooks and class name, so all that holds or inspects it
keeps working.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

Methods = Callable[[Any], dict[str, Any]]
"""Takes the stock class. Stored pickles refer to such a function by its name and module."""


def stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_tegula_stock", type(module))


def is_swapped(module: nn.Module) -> bool:
    return hasattr(type(module), "_tegula_stock")


def obstacle(module: nn.Module) -> str:
    """Why the module's class cannot be changed, if it cannot."""
    if "forward" in vars(module):
        return "its forward has been replaced on the instance"
    if parametrize.is_parametrized(module) or isinstance(module, LazyModuleMixin):
        return "torch manages its class, since it is parametrized or lazy"
    if is_swapped(module) and stock_class(module) is type(module):
        return "its class has been derived from an accelerated one"
    return ""


@functools.cache
def _subclass(stock: Any, methods: Methods) -> Any:
    own: dict[str, Any]
    own = {name: functools.wraps(getattr(stock, name))(method) for name, method in methods(stock).items()}
    own |= {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__reduce_ex__": lambda self, protocol: (revive, (stock, methods), self.__getstate__()),
        "__prepare_scriptable__": _stock_copy,
        "_tegula_stock": stock,
    }
    base: Any = type(stock)
    return _metaclass(base)(stock.__name__, (stock,), own)


@functools.cache
def _metaclass(base: Any) -> Any:
    """Makes our subclass equal to the stock class, by which tools such as `quantize_dynamic` find layers."""

    def stock_of(cls: Any) -> Any:
        return vars(cls).get("_tegula_stock", cls) if isinstance(cls, type) else cls

    class LikeStock(base):
        def __eq__(cls, other: object) -> bool:
            return stock_of(cls) is stock_of(other)

        def __hash__(cls) -> int:
            return type.__hash__(stock_of(cls))

    return LikeStock


def _stock_copy(module: nn.Module) -> nn.Module:
    unswap(twin := copy.copy(module))
    return twin


def revive(stock: Any, methods: Methods) -> Any:
    """Stored pickles refer to this function by its name and module."""
    return object.__new__(_subclass(stock, methods))


def swap(module: nn.Module, methods: Methods) -> None:
    module.__class__ = _subclass(stock_class(module), methods)


def unswap(module: nn.Module) -> None:
    module.__class__ = stock_class(module)
    for name in [name for name in vars(module) if name.startswith("_tegula_")]:
        del vars(module)[name]


def shortcut(stock: Any, ours: Callable[[Any, Any], Any]) -> dict[str, Any]:
    """A forward that first offers a call with just one argument to `ours`, which may give None."""
    theirs = stock.forward

    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        if len(arguments) == 1 and not named:
            result = ours(self, arguments[0])
            if result is not None:
                return result
        return theirs(self, *arguments, **named)

    return {"forward": forward}


def inherits(module: nn.Module, base: Any, *methods: str) -> bool:
    """Whether these methods are the very ones that the library defines in `base`."""
    stock, found = stock_class(module), [getattr(base, name) for name in methods]
    return all(
        getattr(stock, name) is method
        and name not in vars(module)
        and getattr(method, "__globals__", {}).get("__name__") == base.__module__
        for name, method in zip(methods, found, strict=True)
    )
