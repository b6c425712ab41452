"""Linear layers with an expert for each token, and the mixture-of-experts layer built from two of them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import tegula.tile as ct
from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import Call, Code, Cost, InvalidCall, Op, Platform, Problem, Sampler
from tegula.dispatch.calls import kind_of
from tegula.dispatch.formulas import in_float64
from tegula.ops import activations, contracts, gpu, tile_kernel
from tegula.ops.contracts import FLOATS, UP_TO_FLOAT32
from tegula.ops.linear import check_weight
from tegula.ops.matmul import REGIMES, regime_of
from tegula.ops.products import floats, grouped, integers, samples, tensor_cores
from tegula.ops.products.grouped import COPY_WIDTH
from tegula.ops.products.method import Family, ProductShape
from tegula.ops.views import temporary
from tegula.quant import PackedSpec
from tegula.runtime import symbolic
from tegula.runtime.arrays import Spec

_SWIGLU_OAI, _ALPHA = "swiglu_oai", 1.702
_FEATURES = ("bias", "limit", _SWIGLU_OAI)
_WEIGHTS = ("weight", "gate_up", "down")
# Below this many rows an expert, reading a weight again beats unpacking it for a whole tile of rows.
_ROWS_WORTH_GROUPING = 1.5


def _by_expert(rows: Array, weight: Any, ids: Array) -> Array:
    """`rows [M, top_k, K]`, each times the weight of its id."""
    y = np.zeros((*ids.shape, weight.shape[1]), rows.dtype, like=rows)
    if isinstance(rows, np.ndarray):  # A whole stack in float64 might not fit in memory.
        for expert in np.unique(ids[ids >= 0]):
            y[ids == expert] = rows[ids == expert] @ in_float64(weight[int(expert)]).T
        return y
    for expert, matrix in enumerate(weight):
        if getattr(ids, "has_values", False):
            y[ids == expert] = rows[ids == expert] @ matrix.T
        else:
            y = np.where((ids == expert)[..., None], rows @ matrix.T, y)
    return y


def _formula(x: Array, weight: Any, ids: Array) -> Array:
    return _by_expert(np.broadcast_to(x[:, None], (*ids.shape, x.shape[1])), weight, ids)


def _gated(gate: Any, up: Any, activation: str, alpha: float) -> Any:
    if activation == _SWIGLU_OAI:
        return gate * activations.sigmoid(alpha * gate) * (up + 1)
    return activations.formula(gate, activation) * up


def _moe_formula(
    x: Array,
    gate_up: Any,
    down: Any,
    ids: Array,
    weights: Array,
    *,
    activation: str = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    limit: float | None = None,
    alpha: float = _ALPHA,
) -> Any:
    def biased(y: Array, bias: Array | None) -> Any:
        return y if bias is None else y + np.where((ids >= 0)[..., None], bias[ids], 0)

    both, inner = biased(_formula(x, gate_up, ids), gate_up_bias), down.shape[2]
    gate, up = both[..., :inner], both[..., inner:]
    if limit is not None:
        gate, up = np.clip(gate, None, limit), np.clip(up, -limit, limit)
    each = biased(_by_expert(_gated(gate, up, activation, alpha), down, ids), down_bias)
    return np.sum(each * np.where(ids >= 0, weights, 0)[..., None], 1)


def _moe_reference(x: Array, gate_up: Any, down: Any, ids: Array, weights: Array, **options: Any) -> Any:
    options = {name: in_float64(value) for name, value in options.items()}
    return _moe_formula(in_float64(x), gate_up, down, ids, in_float64(weights), **options)


def _stacks(call: Call) -> dict[str, Any]:
    return {role: tensor for role, tensor in call.tensors.items() if role in _WEIGHTS}


def _cost(call: Call) -> Cost:
    pairs, experts, stacks = (
        call.sizes["M"] * call.sizes["top_k"],
        max(1, call.sizes["E"]),
        _stacks(call).values(),
    )
    unread = sum(stack.nbytes for stack in stacks) * (1 - 1 / experts) ** pairs
    return Cost(
        2 * pairs * sum(math.prod(stack.shape[1:]) for stack in stacks), call.nbytes - unread, overhead=2e-5
    )


def _cases(draw: Sampler, formats: Sequence[str]) -> Iterator[tuple[Array, Callable[[int, int], Any], Array]]:
    """Rows, a maker of stacks, and ids."""

    def case(dtype: str, kind: str | None, tokens: int) -> tuple[Array, Callable[[int, int], Any], Array]:
        def stack(rows: int, depth: int) -> Any:
            if kind is None:
                return draw.weight((5, rows, depth), dtype, scale=0.05).swapaxes(1, 2).copy().swapaxes(1, 2)
            return samples.packed(draw, (5, rows, depth), kind)

        x = draw.rows((tokens, draw.length(256)), dtype, scale=0.3)
        return x, stack, draw.rng.integers(-1, 5, (tokens, 3))

    if draw.family == "long":
        yield from (case("float32", kind, 2) for kind in (None, "q4_0"))
        return
    for number, dtype in enumerate(FLOATS):
        yield case(dtype, None, (2, 40)[number % 2])
    for number, kind in enumerate(formats):
        yield case(UP_TO_FLOAT32[number % 3], kind, (40, 2)[number % 2])


def _samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for x, stack, ids in _cases(draw, samples.FORMATS):
        yield {"x": x, "weight": stack(17 if draw.family == "long" else 259, x.shape[1]), "ids": ids}


def _moe_samples(draw: Sampler) -> Iterator[dict[str, Any]]:
    for x, stack, ids in _cases(draw, ("q4_0", "q8_0", "nf4", "bf16")):
        shares = draw.rng.random(ids.shape).astype(x.dtype)
        depth, inner = x.shape[1], 32 if draw.family == "long" else 192
        options: dict[str, Any] = {}
        if x.dtype == np.float16:
            biases = (draw.normal((5, rows), scale=0.2) for rows in (2 * inner, depth))
            options = dict(zip(("gate_up_bias", "down_bias"), biases, strict=True))
            options |= {"limit": 0.5, "activation": _SWIGLU_OAI}
        yield {
            "x": x,
            "gate_up": stack(2 * inner, depth),
            "down": stack(depth, inner),
            "ids": ids,
            "weights": shares,
        } | options


def _sizes(x: Any, name: str, weight: Any, ids: Any) -> dict[str, int]:
    check_weight(name, weight, x)
    tokens, depth = contracts.array("x", x, FLOATS, rank=2).shape
    if len(weight.shape) != 3 or weight.shape[2] != depth:
        raise InvalidCall(
            Code.DIMENSIONS,
            f"`{name}` must have the shape (E, N, {depth}) to fit `x` {x.shape}, got {weight.shape}",
        )
    top_k = contracts.array("ids", ids, contracts.INTEGERS, rank=2).shape[1]
    contracts.shaped("ids", ids, contracts.INTEGERS, (tokens, top_k))
    return {"M": tokens, "top_k": top_k, "E": weight.shape[0], "N": weight.shape[1], "K": depth}


def _check_ids(x: Array, weight: Any, ids: Array) -> None:
    contracts.values_within("expert_linear", "ids", ids, -1, weight.shape[0] - 1)


def _check_moe_ids(x: Array, gate_up: Any, down: Any, ids: Array, *_: Any, **__: Any) -> None:
    contracts.values_within("moe", "ids", ids, -1, gate_up.shape[0] - 1)


@dispatch.define(
    formula=_formula,
    reference=lambda x, weight, ids: _formula(in_float64(x), weight, ids),
    packed=("weight",),
    cost=_cost,
    samples=_samples,
    regimes=REGIMES,
    check_values=_check_ids,
    batched=("x", "ids"),
)
def expert_linear(x: Any, weight: Any, ids: Any) -> Problem:
    """`y[m, j] = x[m] @ weight[ids[m, j]].T`, for `x [M, K]`, `weight [E, N, K]` and `ids [M, top_k]`.

    The id -1 gives zeros, and any other outside the stack raises an `IndexError`.
    """
    sizes = _sizes(x, "weight", weight, ids)
    return Problem(sizes, {"y": Spec((*ids.shape, sizes["N"]), x.dtype)}, regime_of(sizes["M"]))


@dispatch.define(
    formula=_moe_formula,
    reference=_moe_reference,
    packed=("gate_up", "down"),
    cost=_cost,
    samples=_moe_samples,
    regimes=REGIMES,
    check_values=_check_moe_ids,
    batched=("x", "ids", "weights"),
)
def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    *,
    activation: str = "silu",
    gate_up_bias: Any = None,
    down_bias: Any = None,
    limit: float | None = None,
    alpha: float = _ALPHA,
) -> Problem:
    """For each token, the sum over its experts of `weights * down(activation(gate(x)) * up(x))`.

    `gate_up [E, 2I, K]` holds the gate's rows and then the up projection's; `down` is `[E, K, I]`. Their
    biases are `[E, 2I]` and `[E, K]`. `ids` and `weights` are `[M, top_k]`, as `route` gives them. The id -1
    adds nothing.

    `limit` first clamps the gate from above, and the up projection from both sides. The activation
    `"swiglu_oai"` is gpt-oss's, `gate * sigmoid(alpha * gate) * (up + 1)`; no other takes `alpha`.
    """
    sizes = _sizes(x, "gate_up", gate_up, ids)
    check_weight("down", down, x)
    wanted = (sizes["E"], sizes["K"], sizes["N"] // 2)
    if contracts.indivisible(sizes["N"], 2) or tuple(down.shape) != wanted:
        raise InvalidCall(
            Code.DIMENSIONS,
            f"`gate_up` {gate_up.shape} must have 2I rows, and `down` the shape {wanted}; got {down.shape}",
        )
    contracts.shaped("weights", weights, contracts.beside(x), ids.shape)
    contracts.choice("activation", activation, (*activations.NAMES, _SWIGLU_OAI))
    contracts.number("limit", 1 if limit is None else limit, above=0)
    contracts.number("alpha", alpha)
    if alpha != _ALPHA and activation != _SWIGLU_OAI:
        raise InvalidCall(
            Code.ARGUMENT, f"`alpha` goes with the activation {_SWIGLU_OAI!r}, not {activation!r}"
        )
    for name, bias, rows in (("gate_up_bias", gate_up_bias, "N"), ("down_bias", down_bias, "K")):
        if bias is not None:
            contracts.shaped(name, bias, contracts.beside(x), (sizes["E"], sizes[rows]))
    given = gate_up_bias is not None or down_bias is not None, limit is not None, activation == _SWIGLU_OAI
    features = frozenset(itertools.compress(_FEATURES, given))
    return Problem(sizes, {"y": Spec(x.shape, x.dtype)}, regime_of(sizes["M"]), features)


@ct.kernel
def _unsort(out: ct.Partition, rows: ct.Array, places: ct.Array) -> None:
    token, choice, part = out.index
    place = ct.load(places, (token, choice), ())
    if place < 0:
        out.store(0)
    else:
        out.store(ct.load(rows, (place, part), (1, COPY_WIDTH)).astype(out.dtype))


@ct.kernel
def _gate(
    hidden: ct.Array,
    halves: tuple[ct.Array, ct.Array],
    biases: Any,
    pairs: ct.Unspecialized[Any],
    limit: float | None,
    alpha: float,
    activation: str,
) -> None:
    (places, ids), pair, part = pairs, (ct.bid(0), ct.bid(1)), ct.bid(2)
    place = ct.load(places, pair, ())
    if place < 0:
        return
    gate, up = (
        _biased(ct.load(half, (place, part), (1, COPY_WIDTH)), bias, ids, pair, part)
        for half, bias in zip(halves, biases, strict=True)
    )
    if limit is not None:
        gate = ct.where(gate > limit, limit, gate)
        up = ct.where(up > limit, limit, ct.where(up < -limit, -limit, up))
    if activation == _SWIGLU_OAI:
        ct.store(hidden, (place, part), gate / (1 + ct.exp(gate * -alpha)) * (up + 1))
    else:
        ct.store(hidden, (place, part), activations.activate(gate, activation) * up)


def _biased(row: ct.Tile, bias: ct.Array | None, ids: ct.Array, pair: tuple[Any, Any], part: Any) -> ct.Tile:
    if bias is None:
        return row
    return row + ct.load(bias, (ct.load(ids, pair, ()).astype(ct.int32), part), row.shape).astype(row.dtype)


@ct.kernel
def _mix(out: ct.Partition, rows: ct.Array, bias: ct.Array | None, pairs: ct.Unspecialized[Any]) -> None:
    (places, ids, weights), (token, part) = pairs, out.index
    total = ct.zeros(out.tile_shape, rows.dtype)
    for choice in range(places.shape[1]):
        place = ct.load(places, (token, choice), ())
        if place >= 0:
            row = _biased(ct.load(rows, (place, part), out.tile_shape), bias, ids, (token, choice), part)
            total += ct.load(weights, (token, choice), ()).astype(rows.dtype) * row
    out.store(total.astype(out.dtype))


def _times(rows: Array, weight: Any, grouping: grouped.Grouping, config: dict[str, Any]) -> Array:
    layout = getattr(weight, "layout", None)
    family = _FAMILIES[config["family"]]
    method = family.method(
        rows, layout, **{name: x for name, x in config.items() if name not in ("family", "folds")}
    )
    return grouped.multiply(rows, weight, grouping, method, family.operand)


def _run(x: Array, weight: Any, ids: Array, *, out: Array, products: list[dict[str, Any]]) -> None:
    grouping = grouped.group(ids, weight.shape[0])
    rows = _times(grouped.sorted_rows(x, grouping), weight, grouping, products[0])
    _unsort(ct.partition(out, (1, 1, COPY_WIDTH)), rows, grouping.places)


def _run_moe(
    x: Array,
    gate_up: Any,
    down: Any,
    ids: Array,
    weights: Array,
    *,
    activation: str = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    limit: float | None = None,
    alpha: float = _ALPHA,
    out: Array,
    products: list[dict[str, Any]],
) -> None:
    grouping, inner = grouped.group(ids, gate_up.shape[0]), down.shape[2]
    both = _times(grouped.sorted_rows(x, grouping), gate_up, grouping, products[0])
    hidden = temporary((both.shape[0], inner), both.dtype, like=both)
    halves, biases = (
        (None, None) if x is None else (x[:, :inner], x[:, inner:]) for x in (both, gate_up_bias)
    )
    arguments = (
        hidden,
        halves,
        biases,
        (grouping.places, ids),
        limit and float(limit),
        float(alpha),
        activation,
    )
    ct.launch(None, (*ids.shape, ct.cdiv(inner, COPY_WIDTH)), _gate, arguments)
    rows = _times(hidden, down, grouping, products[1])
    _mix(ct.partition(out, (1, COPY_WIDTH)), rows, down_bias, (grouping.places, ids, weights))


def _register(op: Op, run: Callable[..., None], name: str, preferred: Sequence[Family], bound: float) -> None:
    """Each stack is multiplied by the first of the `preferred` families that takes it."""

    def family_for(role: str, stack: Any) -> Family | None:
        kinds = {kind_of(stack), *(["packed"] if isinstance(stack, PackedSpec) else [])}
        return next(
            (f for f in preferred if not kinds.isdisjoint(f.kinds) and not f.refusal(role, stack)), None
        )

    def products(call: Call) -> Iterator[tuple[Family, ProductShape]]:
        average = symbolic.rounded_up(call.sizes["M"]) * call.sizes["top_k"] / max(1, call.sizes["E"])
        rows = (
            1 if call.sizes["M"] == 1 or average < _ROWS_WORTH_GROUPING else max(16, math.ceil(1.5 * average))
        )
        for role, stack in _stacks(call).items():
            if family := family_for(role, stack):
                yield family, ProductShape(rows, stack)

    def on_gpus(call: Call, stack: Any) -> ProductShape:
        return ProductShape(ct.cdiv(call.sizes["M"] * call.sizes["top_k"], max(1, call.sizes["E"])), stack)

    def accepts(call: Call, platform: Platform) -> tuple[str, str] | None:
        for family, shape in products(call):
            if objection := family.objection(on_gpus(call, shape.weight), platform):
                return objection
        refused = (
            f"`{role}` is {kind_of(x)}" for role, x in _stacks(call).items() if not family_for(role, x)
        )
        takes = (
            "quantized groups of 4 or more"
            if len(preferred) == 1
            else "packed weights" + " or bfloat16" * bool(preferred[0].only_on)
        )
        return next(
            ((Code.FORMAT, f"{what}, but it takes only {takes}") for what in refused),
            None,
        )

    def efficiency(call: Call, platform: Platform) -> float:
        # The CPU's ways are no match for tensor cores.
        share = 0.3 if gpu.is_triton(platform) and not preferred[0].only_on else 0.9
        return share * min(family.efficiency(shape, platform) for family, shape in products(call))

    def configs(call: Call, platform: Platform) -> list[dict[str, Any]]:
        def own(family: Family, shape: ProductShape) -> list[dict[str, Any]]:
            if not platform.is_gpu:
                return family.configs(shape, platform)
            if family.only_on:
                return family.configs(on_gpus(call, shape.weight), platform)
            # There the order of a sum follows the tile.
            fixed = gpu.SIDE if family is floats.PLAIN_INVARIANT else 32
            return (
                ProductShape(fixed, shape.weight) if is_fixed_on_gpus else on_gpus(call, shape.weight)
            ).gpu_configs()

        choices = ([{"family": f.name, **each} for each in own(f, shape)] for f, shape in products(call))
        return [{"products": list(row)} for row in zip(*choices, strict=False)]

    is_invariant = all(family.precision.invariant for family in preferred)
    is_fixed_on_gpus = floats.PLAIN_INVARIANT in preferred
    claims = dataclasses.replace(preferred[0].precision, max_relative=bound, invariant=is_invariant)
    tile_kernel.register(
        op,
        name,
        efficiency=efficiency,
        dtypes={role: (*FLOATS, "packed") for role in _WEIGHTS if role in op.definition.signature.parameters},
        accepts=accepts,
        features=_FEATURES if op is moe else (),
        regimes=preferred[0].regimes,
        configs=configs,
        precision=claims,
        on_gpus={"precision": dataclasses.replace(claims, invariant=is_fixed_on_gpus)},
        # The deterministic policy goes by this alone, and takes the coarsest rounding that it admits.
        priority=round(1e4 * bound) + is_invariant - is_fixed_on_gpus,
        **preferred[0].placement,
    )(run)


_ACCURATE = (integers.INT16, floats.PLAIN, floats.PACKED, floats.DEQUANTIZING)
_INVARIANT = (floats.PLAIN_INVARIANT, floats.PACKED, floats.DEQUANTIZING)
_ON_INTEGERS = (integers.INT16_OF_THREE, integers.INT8_FINE, integers.INT8)
_ON_TENSOR_CORES = (tensor_cores.QUANTIZED, tensor_cores.DENSE_BFLOAT16)
_ROUNDED = (tensor_cores.ROUNDED,)
_FAMILIES = {
    family.name: family for family in (*_ACCURATE, *_INVARIANT, *_ON_INTEGERS, *_ON_TENSOR_CORES, *_ROUNDED)
}

_register(expert_linear, _run, "tile_accurate", _ACCURATE, 1e-4)
_register(expert_linear, _run, "tile_packed", (integers.INT16, *_INVARIANT[1:]), 1e-4)
_register(expert_linear, _run, "tile_invariant", _INVARIANT, 1e-5)
_register(expert_linear, _run, "tile_int8_fine", [integers.INT8_FINE], 1e-2)
_register(expert_linear, _run, "tile_int8", [integers.INT8], integers.INT8_ERROR)
# The gate, the up projection and the down projection each add their rounding.
_register(moe, _run_moe, "tile_accurate", (integers.INT16_OF_THREE, *_ACCURATE[1:]), 1e-4)
_register(moe, _run_moe, "tile_packed", (integers.INT16_OF_THREE, *_INVARIANT[1:]), 1e-4)
_register(moe, _run_moe, "tile_invariant", _INVARIANT, 2e-5)
_register(moe, _run_moe, "tile_int8", [integers.INT8], 2 * integers.INT8_ERROR)
_register(expert_linear, _run, "tile_tensor_cores", _ON_TENSOR_CORES, 1e-4)
_register(expert_linear, _run, "tile_bfloat16", _ROUNDED, 8e-3)
_register(moe, _run_moe, "tile_tensor_cores", _ON_TENSOR_CORES, 1e-4)
_register(moe, _run_moe, "tile_bfloat16", _ROUNDED, 2e-2)
