"""What a launch, a replay, an op call, a selection and a new process cost."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tegula
import tegula.tile as ct
from tegula import dispatch, ops
from tegula.bench import harness, user_kernels
from tegula.bench.harness import Result
from tegula.runtime import timing

_CALLS = 1000
_NEW_ROW_COUNTS = range(5, 306)
_NEW_SIZE_SECONDS, _SELECT_SECONDS, _RESOLUTION_SECONDS = 50e-6, 20e-6, 1e-7
_FIRST_OP = "import numpy, tegula; tegula.ops.rms_norm(numpy.ones((4, 64), 'float32'))"


def _repeated(run: harness.Run) -> harness.Run:
    def many() -> None:
        for _ in range(_CALLS):
            run()

    return many


def run() -> Iterator[Result]:
    torch = harness.peer("torch")
    a, b, c = (np.full(8, number, np.float32) for number in (1, 2, 0))
    left, right = torch.from_numpy(a), torch.from_numpy(b)
    tiny_add = {"torch.add": _repeated(lambda: torch.add(left, right))}

    launch = _repeated(lambda: ct.launch(None, (1,), user_kernels.add, (a, b, c, 8)))
    yield harness.compare("a cached launch", launch, tiny_add, 1 / 1.5).per(_CALLS)
    operands = (left, right, torch.zeros(8), 8)
    on_tensors = _repeated(lambda: ct.launch(None, (1,), user_kernels.add, operands))
    yield harness.compare("a cached launch on tensors", on_tensors, tiny_add, 1).per(_CALLS)
    harness.check("add", operands[2], a + b, 0)
    with tegula.capture() as graph:
        launch()
    c[:] = 0
    yield harness.compare("a replayed launch", graph.replay, tiny_add, 2).per(_CALLS)
    harness.check("add", c, a + b, 0)

    x, weight = np.random.default_rng(0).standard_normal((2, 4, 64), np.float32)
    tensors, functional = (torch.from_numpy(x), torch.from_numpy(weight)), torch.nn.functional
    gain, gain_tensor = weight[0], tensors[1][0]
    calls: dict[str, tuple[harness.Run, harness.Run]] = {
        "linear": (lambda: ops.linear(x, weight), lambda: functional.linear(*tensors)),
        "rms_norm": (
            lambda: ops.rms_norm(x, gain),
            lambda: functional.rms_norm(tensors[0], (64,), gain_tensor, 1e-6),
        ),
    }
    for name, (ours, theirs) in calls.items():
        yield harness.compare(
            f"a cached call of {name}, 4x64", _repeated(ours), {"torch": _repeated(theirs)}, 0.5
        ).per(_CALLS)
        harness.check(name, ours(), theirs(), 1e-5)

    tiny = torch.randn(1, 8)
    ours, theirs = (lambda: ops.softmax(tiny)), (lambda: torch.softmax(tiny, -1))
    peers = {"torch": _repeated(theirs)}
    yield harness.compare("a repeated softmax of a 1x8 tensor", _repeated(ours), peers, 0.5).per(_CALLS)
    harness.check("softmax", ours(), theirs(), 1e-5)
    yield _at_new_sizes("softmax", ops.softmax)
    yield _at_new_sizes("linear", lambda rows: ops.linear(rows, tensors[1]))
    (selections,) = harness.in_turns([lambda: dispatch.select(ops.linear, *tensors)])
    yield _within("dispatch.select", selections, _SELECT_SECONDS)

    yield _alternating()
    python = partial(subprocess.run, check=True)
    first_op, import_torch = (
        partial(python, [sys.executable, "-c", code]) for code in (_FIRST_OP, "import torch")
    )
    yield harness.compare("a new process's first op", first_op, {"import torch": import_torch}, 2, rounds=3)


def _within(work: str, seconds: list[float], allowed: float) -> Result:
    return harness.result_of(work, "its allowance", seconds, [allowed] * len(seconds), 1)


def _at_new_sizes(name: str, call: Callable[[Any], object]) -> Result:
    """What the first call at each number of rows takes beyond the second."""
    torch, extra = harness.peer("torch"), []
    for count in _NEW_ROW_COUNTS:
        run = partial(call, torch.ones(count, 64))
        first, second = timing.seconds_for(run), timing.seconds_for(run)
        extra.append(max(first - second, _RESOLUTION_SECONDS))
    return _within(f"a call of {name} at a new size, beyond a repeat", extra, _NEW_SIZE_SECONDS)


def _alternating() -> Result:
    torch, size = harness.peer("torch"), 1 << 18
    a, b, c = np.ones((3, size), np.float32)
    x, y = torch.ones(size), torch.empty(size)
    ours = partial(user_kernels.add.run, (size // 4096,), (a, b, c, 4096))
    theirs = partial(torch.mul, x, 2, out=y)
    together, *alone = harness.in_turns([lambda: (ours(), theirs()), ours, theirs], rounds=15, pause=0.02)
    harness.check("add", c, a + b, 0)
    apart = [sum(pair) for pair in zip(*alone, strict=True)]
    return harness.result_of("a kernel and a torch op, alternating", "each alone", together, apart, 1 / 1.15)
