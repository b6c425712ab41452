"""Attention, through transformers' attention and mask interfaces.

There are two implementations, because each must mean exactly what the one before it did: "tegula"
stands for "sdpa", and "tegula_eager" for a model's own eager function. Each hands back the calls that
it does not take.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from tegula import ops
from tegula.torch import gains, probes, swapping
from tegula.torch import transformers_internals as internals
from tegula.torch.calls import attempt, autocast, product_dtype
from tegula.torch.findings import ROWS, Finding, kernel, spec

OURS = {"sdpa": "tegula", "eager": "tegula_eager"}
STOCK = {ours: stock for stock, ours in OURS.items()}

_EAGER = "eager_attention_forward"
_EAGER_PARAMETERS = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "softcap"}
# All that an eager function may mention. Sinks, biases and clamps, which a probe could miss, need more.
_EAGER_NAMES = {"torch", "nn", "functional", "F", "matmul", "transpose", "contiguous", "softmax", "dropout"}
_EAGER_NAMES |= {"tanh", "to", "type", "dtype", "float32", "size", "shape", "repeat_kv", "training"}
_EAGER_NAMES |= {"head_dim", "num_key_value_groups"}
# sdpa reads these too, in one version of transformers or another.
_LEFT_TO_SDPA = ("position_bias", "softcap", "head_mask", "cache", "s_aux")
_TYPICAL_WIDTH = (8, 64)


def _gains(q: Tensor, k: Tensor, is_fused: bool) -> bool:
    if is_dynamo_compiling():
        return q.dtype in gains.EMULATED or gains.is_demanded()
    batch, heads, queries, size = q.shape
    return (
        gains.attention(product_dtype(q), queries, k.shape[2], batch * heads * size, is_fused)
        or gains.is_demanded()
    )


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
    groups, (q, k, v) = getattr(module, "num_key_value_groups", 1), autocast(q, k, v)
    if k.shape[:2] != (q.shape[0], q.shape[1] / groups) or k.dtype != q.dtype or v.shape[:3] != k.shape[:3]:
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[-1] in (1, k.shape[2])):
        return None
    y = attempt(ops.attention, q, k, v, mask=mask, **options)
    return None if y is None else (y.transpose(1, 2).contiguous(), None)


def _like_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **named: Any
) -> Any:
    takes = not rest and query.ndim == 4 and _gains(query, key, True) and not named.get("dropout")
    if takes and all(named.get(name) is None for name in _LEFT_TO_SDPA):
        queries, causal = query.shape[2], named.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        causal = bool(causal and attention_mask is None and queries > 1)
        # sdpa aligns its diagonal at the top left, so later keys are the unused end of a static cache.
        k, v = (key[:, :, :queries], value[:, :, :queries]) if causal else (key, value)
        if not causal or k.shape[2] == queries:
            result = _attend(module, query, k, v, attention_mask, causal=causal, scale=named.get("scaling"))
            if result is not None:
                return result
    return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **named)


def _as_eager(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, named: Any, caps: bool) -> Any:
    if named.get("dropout") or named.get("scaling") is None or getattr(mask, "dtype", None) == torch.bool:
        return None
    return _attend(
        module, q, k, v, mask, scale=named["scaling"], softcap=named.get("softcap") if caps else None
    )


def _wants_weights(module: Any, named: Any) -> bool:
    is_asked = named.get("output_attentions") or getattr(module.config, "output_attentions", False)
    return bool(is_asked or any("attentions" in name for name in internals.collected_outputs()))


def _like_eager(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **named: Any
) -> Any:
    eager = vars(module).get("_tegula_eager") or _eager_of(module)
    if eager is None:
        raise ValueError(
            f"{type(module).__name__} has no {_EAGER}; use the attention implementation 'tegula'"
        )
    takes = not rest and query.ndim == 4 and "_tegula_caps" in vars(module) and _gains(query, key, False)
    if takes and not _wants_weights(module, named):
        result = _as_eager(module, query, key, value, attention_mask, named, module._tegula_caps)
        if result is not None:
            return result
    return eager(module, query, key, value, attention_mask, *rest, **named)


AttentionInterface.register(OURS["sdpa"], _like_sdpa)
AttentionInterface.register(OURS["eager"], _like_eager)
AttentionMaskInterface.register(OURS["sdpa"], sdpa_mask)
AttentionMaskInterface.register(OURS["eager"], eager_mask)
internals.count_as_eager(OURS["eager"])


def _callers(module: nn.Module) -> list[Any]:
    """The forwards of its class and of the bases that use the interface."""
    forwards = (vars(base).get("forward") for base in swapping.stock_class(module).__mro__)
    found = (inspect.unwrap(forward) for forward in forwards if inspect.isfunction(forward))
    return [each for each in found if "ALL_ATTENTION_FUNCTIONS" in each.__code__.co_names]


def _eager_of(module: nn.Module) -> Any:
    caller = next(iter(_callers(module)), None)
    return caller.__globals__.get(_EAGER) if caller and _EAGER in caller.__code__.co_names else None


@functools.cache
def _is_plain(eager: Any) -> bool:
    if (
        not inspect.isfunction(eager)
        or eager.__closure__
        or not _EAGER_NAMES.issuperset(eager.__code__.co_names)
    ):
        return False
    parameters = inspect.signature(eager).parameters
    repeats = "repeat_kv" in eager.__code__.co_names

    def cases(draw: probes.Draw) -> Iterator[probes.Case]:
        inputs = draw(2, 4, 5, 8) * 3, *(draw(2, 2 if repeats else 4, 7, 8) for _ in "kv")
        yield (*inputs, draw(2, 1, 5, 7)), {"scaling": 0.3, "softcap": 2.0}
        yield (*inputs, None), {"scaling": 0.7}

    module = SimpleNamespace(num_key_value_groups=2 if repeats else 1, head_dim=8, training=False)
    return parameters.keys() <= {*_EAGER_PARAMETERS, "kwargs"} and probes.agree(
        "attention",
        lambda *inputs, **named: eager(module, *inputs, **named)[0],
        lambda *inputs, **named: _as_eager(module, *inputs, named, "softcap" in parameters)[0],  # type: ignore[call-arg]
        cases,
    )


@functools.cache
def _branches_on(file: ModuleType | None, name: str) -> bool:
    """Whether the file tests for this implementation by name, which would no longer match."""
    try:
        source = inspect.getsource(file)  # type: ignore[arg-type]
    except (OSError, TypeError):
        return True
    if f'"{name}"' not in source and f"'{name}'" not in source:
        return False
    tests = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare | ast.Match))
    return any(isinstance(x, ast.Constant) and x.value == name for test in tests for x in ast.walk(test))


def _stock_of(config: Any) -> Any:
    current = internals.attention_implementation(config)
    return STOCK.get(current, current)


def _obstacle(config: Any, users: list[nn.Module]) -> str:
    """`users` are all the modules that hold this config, and so all that a change to it reaches."""
    stock = _stock_of(config)
    if stock not in OURS:
        return f"it uses the attention implementation {stock!r}"
    models = [user for user in users if isinstance(user, PreTrainedModel)]
    if not all(map(internals.uses_attention_interface, models)):
        return "some attention of its model does not go through transformers' interface"
    files = {sys.modules.get(swapping.stock_class(user).__module__) for user in users if _callers(user)}
    files |= {
        sys.modules.get(base.__module__) for x in models for base in type(x).__mro__ if _is_model_file(base)
    }
    if any(_branches_on(file, stock) for file in files):
        return f"its model's code tests for {stock!r} by name"
    if stock == "sdpa":
        return ""
    if getattr(config, "output_attentions", False):
        return "its config asks for the attention weights"
    if not models or not all(map(internals.has_fused_attention, models)):
        return "its model may need the attention weights"
    layers = [user for user in users if _callers(user)]
    if any("output_attentions" in inspect.signature(layer.forward).parameters for layer in layers):
        return "its eager form gives the attention weights"
    if not all(_is_plain(_eager_of(layer)) for layer in layers):
        return "its eager function does more than scale, cap, mask and average"
    return ""


def _is_model_file(base: type) -> bool:
    return base.__module__.startswith("transformers.models.")


class Recognizer:
    def __init__(self, model: nn.Module) -> None:
        self._users: dict[int, list[nn.Module]] = {}
        for module in model.modules():
            if config := vars(module).get("config"):
                self._users.setdefault(id(config), []).append(module)
        self._obstacles: dict[int, str] = {}
        self._dtype_source = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))

    def __call__(self, module: Any) -> Finding | None:
        if not _callers(module):
            return None
        if not (stock := _stock_of(config := vars(module).get("config"))):
            return Finding("attention", "it has no config that says which implementation it uses")
        if id(config) not in self._obstacles:
            self._obstacles[id(config)] = _obstacle(config, self._users[id(config)])

        def apply() -> None:
            # Sub-configs are judged one by one.
            internals.set_attention_implementation(config, OURS[stock])
            if stock == "eager":
                module._tegula_eager = eager = _eager_of(module)
                module._tegula_caps = "softcap" in inspect.signature(eager).parameters

        def kernels() -> dict[str, str]:
            heads, size = getattr(config, "num_attention_heads", 0), getattr(module, "head_dim", 0)
            heads, size = (heads, size) if isinstance(heads, int) and heads and size else _TYPICAL_WIDTH
            example, keys, found = next(module.parameters(), self._dtype_source), ROWS["prompt"], {}
            dtype = product_dtype(example)
            for call, rows in ROWS.items():
                has_gain = gains.attention(dtype, rows, keys, heads * size, stock == "sdpa")
                q, k = (spec(example, 1, heads, count, size, dtype=dtype) for count in (rows, keys))
                found[call] = kernel(has_gain or gains.is_demanded(), ops.attention, q, k, k)
            return found

        return Finding("attention", self._obstacles[id(config)], apply, kernels)


def is_applied(module: Any) -> bool:
    return internals.attention_implementation(module.config) in STOCK


def undo(module: Any) -> None:
    config = vars(module).get("config")
    if stock := STOCK.get(internals.attention_implementation(config)):
        internals.set_attention_implementation(config, stock)
