"""A model with its weights, and the step that runs a packed batch through it. The caller owns the memory."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tegula import dispatch
from tegula.compiler.semantics import Array
from tegula.dispatch import policies
from tegula.errors import CaptureError
from tegula.graph import warming
from tegula.graph.executable import Executable
from tegula.llm.models.blocks import Experts
from tegula.llm.models.config import Config
from tegula.llm.models.host_steps import HostSteps
from tegula.llm.models.inputs import PAGE_TOKENS, Batch, Pages, State, found_in
from tegula.llm.models.stages import Stages, kept_by, leaves, mapped
from tegula.llm.models.weights import Weights
from tegula.ops.products.integers import INT8_ERROR
from tegula.quant import PackedSpec, PackedWeight
from tegula.runtime import ahead, devices, threads
from tegula.runtime.device_arrays import placed
from tegula.runtime.tracing import Replayer

Memory = tuple[Array, ...]

MOST_TOKENS, MOST_SEQUENCES = 512, 64
"""The largest batch that `warm_up_jobs` compiles for."""
_FLOAT16_ERROR = 1e-3
# On a GPU the arrays of a batch lie in one, each aligned as a new array would be.
_ALIGNED_WORDS = 64


def matrices(*weights: Any) -> list[PackedWeight]:
    return [x for x in leaves(weights) if isinstance(x, PackedWeight)]


class Network:
    def __init__(self, config: Config, weights: list[Weights], queue: devices.Queue | None) -> None:
        if queue:
            copies = {id(x): x for x in leaves(tuple(weights))}  # A tied head is still the embedding.
            copies = {key: placed(x, queue) for key, x in copies.items()}
            weights = [mapped(lambda x: copies[id(x)], each) for each in weights]
        specs: dict[PackedSpec, PackedSpec] = {}
        for weight in matrices(*weights):  # A program asks Python to compare those that are not one object.
            weight.spec = specs.setdefault(weight.spec, weight.spec)
        self.config, self.weights, self.device = config, weights, queue.name if queue else devices.HOST
        self.kept: tuple[Pages | State, ...] = tuple(kept for _, kept in kept_by(config))
        """One for each array of the memory."""
        self.windows = tuple(dict.fromkeys(kept.window for kept in self.kept if isinstance(kept, Pages)))
        """Each has one table of pages, which serves all arrays with that window."""
        self._like = placed(np.zeros(1, np.int32), queue)
        self._first_pages = next((n for n, kept in enumerate(self.kept) if isinstance(kept, Pages)), None)
        self._stages, self._lock = dict[Any, tuple[Stages, Replayer]](), threading.RLock()
        self._host_steps, self._has_experts = HostSteps(), any(found_in(tuple(set(config.layers)), Experts))
        self._buffers = functools.lru_cache(maxsize=8)(self._new_buffers)

    @property
    def is_quantized(self) -> bool:
        return any(weight.layout for weight in matrices(*self.weights))

    def cache_dtype(self) -> np.dtype[Any]:
        """Half the bytes to read, where the policy already admits larger errors than that adds."""
        is_loose = dispatch.current_policy().bounds.get("max_relative", math.inf) >= _FLOAT16_ERROR
        return np.dtype(np.float16 if is_loose else np.float32)

    def allocate(self, pages: Sequence[int], slots: int, dtype: Any = None) -> Memory:
        """With so many pages for each window. Nothing in it is initialized."""
        dtype = self.cache_dtype() if dtype is None else dtype

        def array(kept: Pages | State) -> Array:
            if isinstance(kept, State):
                return np.empty((slots, *kept.shape), np.float32, like=self._like)
            shape = (pages[self.windows.index(kept.window)], *(kept.shape[axis] for axis in kept.order))
            return np.empty(shape, dtype, like=self._like).transpose(
                0, *(np.argsort(kept.order) + 1).tolist()
            )

        return tuple(map(array, self.kept))

    def _stages_for(self, memory: Memory) -> tuple[Stages, Replayer]:
        dtype = None if self._first_pages is None else memory[self._first_pages].dtype
        if dtype not in self._stages:
            with self._lock:
                stages = Stages(self.config, self.weights, self.windows, dtype, self.device)
                whole = Replayer(stages.run, dict(enumerate(stages.shapes)), patience=1)
                self._stages.setdefault(dtype, (stages, whole))
        return self._stages[dtype]

    def step(self, batch: Batch, memory: Memory) -> Array:
        """Writes the memory, and gives the logits of the batch's rows, on the model's device.

        On a CPU a token's logits have the same bits in any batch, however its sequence was cut into steps.
        """
        (stages, whole), arrays = (
            self._stages_for(memory),
            (*batch[:4], *batch.tables, *batch.slots, *batch[6:]),
        )
        logits = self._new_logits(len(batch.rows))
        if self.device == devices.HOST:
            with self._policy():
                self._host_steps.run(stages, arrays, memory, logits)
            return logits
        # One program sends a GPU the whole step, and is fastest on the arrays that it had last time.
        with self._lock:
            staging, parts, words, views, result = self._buffers(
                tuple([x.shape for x in arrays]), logits.shape
            )
            for part, array in zip(parts, arrays, strict=True):
                part[...] = array
            words[...] = staging
            with self._policy():
                whole(*views, *memory, result)
            logits[...] = result
        return logits

    def _new_buffers(self, shapes: tuple[tuple[int, ...], ...], logits: tuple[int, ...]) -> tuple[Any, ...]:
        counts = list(map(math.prod, shapes))
        *starts, total = itertools.accumulate(
            (count + -count % _ALIGNED_WORDS for count in counts), initial=0
        )
        staging, words = np.zeros(total, np.int32), np.empty(total, np.int32, like=self._like)
        parts, views = (
            [
                x[start : start + count].reshape(shape)
                for start, count, shape in zip(starts, counts, shapes, strict=True)
            ]
            for x in (staging, words)
        )
        return staging, parts, words, views, np.empty(logits, np.float32, like=self._like)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Another thread measures the weights, which is mostly native code, while the block runs Python."""
        waiting = collections.deque(matrices(*self.weights) if threads.get_num_threads() > 1 else ())

        def measure() -> None:
            # From the end, since tracing starts with the first layers. Their use will raise any error again.
            with contextlib.suppress(Exception):
                while True:
                    _ = waiting.pop().fields

        helper = threading.Thread(target=measure, name="tegula-weights")
        try:
            helper.start()
            yield
        finally:
            waiting.clear()
            if helper.is_alive():
                helper.join()

    def warm_up_jobs(self, tokens: Iterable[int] | None) -> list[ahead.Job]:
        """They compile for any batch, or for one sequence in steps of so many tokens."""
        memory = self.allocate([2] * len(self.windows), 2)
        stages, _ = self._stages_for(memory)
        work: list[ahead.Job] = []
        if tokens is None:
            work += [functools.partial(self._warm_up_any_batch, each) for each in stages.executables]
        for count in sorted(tokens or (), reverse=True):
            values = stages.values(*self._blank_batch(count), *memory, self._new_logits(1))
            calls = dict(stages.calls(1)).items()
            work += [functools.partial(each.replayer.program, *taken(values)) for each, taken in calls]

        def perform(job: ahead.Job) -> None:
            with self._policy(), contextlib.suppress(CaptureError):
                job()

        return [functools.partial(perform, job) for job in work]

    def _warm_up_any_batch(self, executable: Executable) -> None:
        most = {"tokens": MOST_TOKENS, "rows": MOST_TOKENS, "sequences": MOST_SEQUENCES}
        most |= {
            f"width{number}": -(-self.config.context // PAGE_TOKENS) for number in range(len(self.windows))
        }
        warming.warm_up(executable, {name: (1, most.get(name)) for name in executable.variables}, ())

    def _blank_batch(self, count: int) -> list[Array]:
        pools = len(self.windows)
        shapes = [
            (count,),
            (count,),
            (2,),
            (1,),
            *[(1, -(-count // PAGE_TOKENS))] * pools,
            *[(count,)] * pools,
        ]
        return [np.empty(shape, np.int32, like=self._like) for shape in (*shapes, (1,), (1,), (count,))]

    def _new_logits(self, rows: int) -> Array:
        return np.empty((rows, self.config.vocabulary), np.float32, like=self._like)

    def _policy(self) -> contextlib.AbstractContextManager[None]:
        return policies.within(_scope(policies.whole_scope(), self.device, self._has_experts))


@functools.lru_cache(64)
def _scope(outer: policies.Scope, device: str, has_experts: bool) -> policies.Scope:
    """What a step adds to its caller's policy."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(policies.within(outer))
        if device == devices.HOST:
            stack.enter_context(dispatch.policy(deterministic=True))
        bound = dispatch.current_policy("moe").max_error if has_experts else None
        if bound and bound >= INT8_ERROR and bound == dispatch.current_policy().max_error:
            # `moe` is three products, and each may round as it would in a dense layer.
            stack.enter_context(dispatch.policy(op="moe", max_error=2 * bound))
        return policies.whole_scope()
