"""Whether a kernel can run a call, and if not, why."""

from collections.abc import Iterator

from tegula.dispatch.calls import Call, Code, kind_of
from tegula.dispatch.platforms import Platform
from tegula.dispatch.policies import Policy
from tegula.dispatch.precision import BOUNDS
from tegula.dispatch.registry import Band, Kernel, MultipleOf
from tegula.runtime.arrays import Spec

Refusal = tuple[str, str]


def refusal(
    kernel: Kernel, call: Call, platform: Platform, policy: Policy, *, is_forced: bool
) -> Refusal | None:
    found = next(_incapabilities(kernel, call, platform), None)
    return found or next(shortfalls(kernel, policy, is_forced=is_forced), None)


def _incapabilities(kernel: Kernel, call: Call, platform: Platform) -> Iterator[Refusal]:
    if mismatch := kernel.platform.mismatch(platform):
        yield Code.PLATFORM, mismatch
    if lacking := sorted(set(kernel.platform.features) - set(platform.features)):
        yield Code.FEATURES, f"it needs {', '.join(lacking)}, which {platform} lacks"
    for role, tensor in call.tensors.items():
        is_plain = isinstance(tensor, Spec)
        allowed = kernel.dtypes.get(role)
        if is_plain and tensor.device != platform.device:
            yield Code.PLATFORM, f"`{role}` is on {tensor.device}, but the platform is {platform.device}"
        if allowed is None and not is_plain and kernel.band is not Band.REFERENCE:
            yield Code.FORMAT, f"`{role}` is packed as {tensor.format}, but it takes only plain arrays"
        if allowed is not None and kind_of(tensor) not in allowed and (is_plain or "packed" not in allowed):
            yield (
                Code.DTYPE if is_plain else Code.FORMAT,
                f"`{role}` is {kind_of(tensor)}, but it takes {', '.join(allowed)}",
            )
        if is_plain and not kernel.strided and not _is_row_major(tensor):
            yield (
                Code.LAYOUT,
                f"`{role}` has the strides {tensor.strides}, but it takes only row-major arrays",
            )
    if kernel.band is not Band.REFERENCE and (lacking := sorted(call.features - set(kernel.features))):
        yield Code.FEATURES, f"the call uses {', '.join(lacking)}, which it does not support"
    for symbol, sizes in kernel.traits.items():
        if call.sizes.get(symbol) not in sizes:
            wanted = (
                sizes
                if isinstance(sizes, MultipleOf)
                else f"in {sizes if isinstance(sizes, range) else sorted(sizes)}"
            )
            yield Code.TRAIT, f"{symbol} is {call.sizes.get(symbol)}, but must be {wanted}"
    if kernel.only_regimes and call.regime not in kernel.regimes:
        yield Code.REGIME, f"the regime is {call.regime}, but it runs only {', '.join(kernel.regimes)}"
    if kernel.outputs and list(kernel.outputs) != list(call.outputs):
        yield (
            Code.FEATURES,
            f"it gives {', '.join(kernel.outputs)}, but the call needs {', '.join(call.outputs)}",
        )
    if kernel.accepts and (found := kernel.accepts(call)):
        yield found


def _is_row_major(tensor: Spec) -> bool:
    dense = Spec(tensor.shape, tensor.dtype).strides
    return all(size <= 1 or a == b for size, a, b in zip(tensor.shape, tensor.strides, dense, strict=True))


def shortfalls(kernel: Kernel, policy: Policy, *, is_forced: bool) -> Iterator[Refusal]:
    precision = kernel.precision
    if policy.strict and kernel.band is Band.REFERENCE and not is_forced:
        yield Code.STRICT, "the policy is strict, which forbids falling back to the reference"
    for name, bound in policy.bounds.items():
        claim = getattr(precision, name) if precision.audited else None
        # Naming a kernel that promises nothing is no silent trade, as long as no bound was asked for.
        if claim is None and not (is_forced and name == "max_relative" and policy.max_error is None):
            state = "is audited but claims no such bound" if precision.audited else "is not audited"
            yield Code.PRECISION, f"the policy bounds the {BOUNDS[name]} at {bound:g}, and it {state}"
        if claim is not None and claim > bound:
            yield Code.PRECISION, f"its {BOUNDS[name]} may reach {claim:g}, above the policy's {bound:g}"
    if policy.accumulate == "float64" and precision.accumulate != "float64":
        yield Code.PRECISION, f"it accumulates in {precision.accumulate}, but the policy asks for float64"
    if policy.deterministic and not (precision.audited and precision.invariant):
        yield (
            Code.DETERMINISM,
            "the policy is deterministic, and its bits may change with the batch or the threads",
        )
