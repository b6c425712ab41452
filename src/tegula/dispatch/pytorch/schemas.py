"""Gives torch's names for the types of a contract's parameters, and of a call's values."""

import inspect
import json
import math
import types
import typing
from typing import Any

import torch

from tegula.dispatch.registry import Definition
from tegula.runtime.arrays import Spec

# In the order in which a value is tested, since a bool is an int.
_SCALARS = {
    "bool": (bool, torch.SymBool),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "str": (str,),
}
_ALSO_TAKES = {"float": ("int",), "int[1]": ("int", "int[]"), "int?[]": ("int[]",), "float[]": ("int[]",)}
NONE, EMPTY = "None", "[]"


def type_of(value: Any) -> str | None:
    """None if no schema can hold the value. Dynamo traces this function."""
    if value is None:
        return NONE
    if isinstance(value, torch.Tensor):
        return "Tensor"
    if isinstance(value, tuple | list):
        return _list_of([type_of(item) for item in value])
    for name, kinds in _SCALARS.items():
        if isinstance(value, kinds):
            return name
    return None


def _list_of(items: list[str | None]) -> str | None:
    present = [item for item in items if item != NONE]
    if not items:
        return EMPTY
    kind = "float" if "float" in present else present[0] if present else "int"
    if (
        kind is None
        or kind.endswith("]")
        or not all(item is not None and takes(kind, item) for item in present)
    ):
        return None
    return f"{kind}?[]" if NONE in items else f"{kind}[]"


def takes(declared: str, given: str) -> bool:
    if given in (NONE, EMPTY):
        return declared.endswith("?") if given == NONE else "[" in declared
    declared = declared.removesuffix("?")
    return given == declared or given in _ALSO_TAKES.get(declared, ())


def _annotated(annotation: Any) -> list[str | None]:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [kind for member in members for kind in _annotated(member)]
    if origin in (tuple, list):
        return [_list_of([kind for member in members if member is not ... for kind in _annotated(member)])]
    if origin is typing.Literal:
        return list(dict.fromkeys(map(type_of, members)))
    if annotation is Spec or hasattr(annotation, "flaw"):
        return ["Tensor"]
    return [
        NONE
        if annotation is types.NoneType
        else next((x for x, kinds in _SCALARS.items() if annotation in kinds), None)
    ]


def declared(definition: Definition) -> dict[str, list[str]]:
    """The types that each parameter takes, where torch has any. One that does not say is an array."""
    try:
        annotations = typing.get_type_hints(definition.contract)
    except (NameError, TypeError):  # They name what only a type checker imports.
        annotations = {}
    found = {}
    for role, parameter in definition.signature.parameters.items():
        default = parameter.default
        if (annotation := annotations.get(role, Any)) is not Any:
            kinds = _annotated(annotation)
        else:
            kinds = ["Tensor" if default is None or default is parameter.empty else type_of(default)]
        if "int" in kinds and "int[]" in kinds:
            kinds = ["int[1]", *(kind for kind in kinds if kind not in ("int", "int[]"))]
        mark = "?" if default is None or NONE in kinds else ""
        if usable := [f"{kind}{mark}" for kind in dict.fromkeys(kinds) if kind not in (None, NONE, EMPTY)]:
            found[role] = usable
    return found


def default_of(parameter: inspect.Parameter, kind: str) -> str | None:
    """As a schema writes it, if it can."""
    default, own = parameter.default, type_of(parameter.default)
    if (
        own is None
        or not takes(kind, own)
        or own.startswith("Tensor")
        or (own == "float" and not math.isfinite(default))
    ):
        return None
    return json.dumps(default) if own == "str" else str(list(default) if own.endswith("]") else default)
