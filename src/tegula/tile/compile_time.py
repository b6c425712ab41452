"""What a kernel can ask of, and promise to, the compiler."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tegula.compiler import dtypes, ir
from tegula.compiler.builder import current
from tegula.compiler.errors import (
    KernelAssertionError,
    LaunchError,
    TileStaticAssertionError,
    TileSyntaxError,
    TileValueError,
)
from tegula.compiler.frontend import values
from tegula.tile import core, windows
from tegula.tile.core import Operand, Tile

T = TypeVar("T")


def static_eval(expr: T, /) -> T:
    """Evaluates an expression as plain Python while compiling. Tiles in it can be inspected and combined.

    >>> ct.static_eval(sorted({3, 1, 2})[-1])
    3
    """
    return expr


def static_assert(condition: Any, message: Any = None, /) -> None:
    """Fails the compile unless the condition holds. Both arguments are evaluated as by `static_eval`.

    >>> ct.static_assert(vector.dtype == ct.int32, f"got {vector.dtype}")
    """
    if not condition:
        raise TileStaticAssertionError(f"Static assertion failed: {message}")


def static_iter(iterable: Iterable[T]) -> Iterable[T]:
    """Unrolls the `for` loop or comprehension that runs over it. Its argument is as for `static_eval`.

    >>> tuple(ct.zeros(size, ct.int32) for size in ct.static_iter(range(1, 3)))
    ([0], [0, 0])
    """
    return iterable


def static_exception(exc: BaseException, /) -> BaseException:
    """With `raise`, fails the compile with a `StaticException` whose cause is `exc`.

    >>> if vector.ndim != 1:
    ...     raise ct.static_exception(ValueError("expected a vector"))
    """
    return exc


def ensure_constant(value: T, /) -> T:
    """Gives `value`, and fails the compile unless it is known at compile time.

    >>> ct.ensure_constant(matrix.ndim * 2)
    4
    """
    if values.is_dynamic(value):
        raise TileStaticAssertionError(
            f"ensure_constant got {values.describe(value)}, which is known only at run time"
        )
    return value


def assume_divisible_by(x: Operand, divisor: int) -> Any:
    """Gives `x`, with a promise that `divisor` divides it. Only the interpreter checks the promise.

    >>> ct.assume_divisible_by(vector.shape[0], 4)
    8
    """
    value, divisor = core.integer_scalar(x, "x"), core.static_int(divisor, "the divisor")
    if divisor < 1:
        raise TileValueError(f"the divisor must be positive, not {divisor}")
    wide = Tile(value).astype(dtypes.int64)
    windows.assume(
        (wide % divisor == 0).value, KernelAssertionError, f"{{}} is not divisible by {divisor}".format, value
    )
    return x


def require(condition: Operand, message: str = "a precondition of the kernel does not hold", /) -> None:
    """Declares a precondition on extents, scalar arguments and the grid. The launcher enforces it.

    From there on the compiler relies on `a == b` and `a % constant == 0`, also when they are joined
    by `&`, to drop checks and edge code.

    >>> ct.require((matrix.shape[0] == matrix.shape[1]) & (vector.shape[0] % 8 == 0))
    """
    builder = current()
    if builder.block is not builder.kernel.body:
        raise TileSyntaxError(
            "a precondition cannot stand inside a loop or a branch, or after an early return"
        )
    holds = values.as_value(values.truth(condition), ir.Type(dtypes.bool_))
    builder.append(
        "check", [holds], site=ir.CheckSite(LaunchError, lambda: message, builder.location, "precondition")
    )
    _learn(holds)


def _learn(fact: ir.Value) -> None:
    builder = current()
    if fact.kind == "and":
        for part in fact.operands:
            _learn(part)
    if fact.kind != "eq" or not fact.operands[0].dtype.is_integer:
        return
    known, other = sorted(map(builder.canonical, fact.operands), key=lambda side: side.constant is None)
    if other.kind == "mod" and known.constant == 0 and other.operands[1].constant:
        builder.learn_divisor(other.operands[0], abs(other.operands[1].constant))
        return
    if other.kind != "param" and known.kind == "param":
        known, other = other, known
    if other.kind == "param" and known is not other and known.block is builder.kernel.entry:
        builder.learn_divisor(known, builder.divisor_of(other))
        builder.equals[other] = known


def grid_dependency_control_wait() -> None:
    """Does nothing: a launch starts only after the one before it has ended.

    >>> ct.grid_dependency_control_wait()
    """


def grid_dependency_control_launch_dependents() -> None:
    """Does nothing: launches never overlap.

    >>> ct.grid_dependency_control_launch_dependents()
    """
