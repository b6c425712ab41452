"""How many threads kernels run on, and whose: ours, or torch's once it is loaded."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import operator
import os
import sys
import threading
from pathlib import Path
from typing import Any

from tegula.errors import ArgumentError, SettingError
from tegula.runtime import compilation, native
from tegula.runtime.arrays import capsule_pointer
from tegula.runtime.native import state
from tegula.runtime.native.state import MAX_THREADS

_SPINS = 1 << 14
_SPINS_WHEN_CROWDED = 1 << 6
_FORKED_WITHOUT_EXEC = 0x40
# In DLPack's exchange table: a header of two words, three other functions, then this one.
_VIEW_FUNCTION = 5

_chosen: int | None = None
_modules_seen = -1
_was_forked = False


def set_num_threads(count: int) -> None:
    """Sets how many threads every later launch may use, whatever torch's setting is."""
    global _chosen, _modules_seen
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ArgumentError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    _chosen, _modules_seen = int(count), -1
    if native.is_loaded():
        refresh()


def get_num_threads() -> int:
    if explicit := _explicit_count():
        return explicit
    if _torch_threads() is not None:
        return min(int(sys.modules["torch"].get_num_threads()), _quota())
    return _count_in("OMP_NUM_THREADS", strict=False) or _usable_cpus()


def _explicit_count() -> int | None:
    return _chosen or _count_in("TEGULA_NUM_THREADS", strict=True)


def _count_in(variable: str, *, strict: bool) -> int | None:
    # OpenMP lists one count for each level of nesting.
    text = os.environ.get(variable, "").split(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return min(int(text), MAX_THREADS)
    if text and strict:
        raise SettingError(f"{variable} must be a positive whole number, not {text!r}")
    return None


def _usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, _quota())


@functools.cache
def _quota() -> int:
    return min(cgroup_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")) or MAX_THREADS, MAX_THREADS)


def cgroup_quota(membership: Path, mount: Path) -> int | None:
    """The whole CPUs that the tightest quota on this process's groups and their parents allows."""
    shares = []
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            # In a container the mount starts at the process's own group, so its parents are tried too.
            for folder in (Path(group), *Path(group).parents):
                base = mount / controllers / folder.relative_to("/")
                with contextlib.suppress(OSError, ValueError):
                    quota, period = map(int, " ".join((base / name).read_text() for name in names).split())
                    shares += [quota / period] if quota > 0 else []
    return max(1, math.floor(min(shares))) if shares else None


def _torch_threads() -> tuple[int, ...] | None:
    """The entry points of the OpenMP runtime that torch has loaded, unless a fork has made it unusable."""
    torch = sys.modules.get("torch")
    if not hasattr(torch, "get_num_threads") or _was_forked or _is_forked_copy():
        return None
    return _openmp_of(sys.modules["torch._C"].__file__)


@functools.cache
def _openmp_of(library_path: str) -> tuple[int, ...] | None:
    # The last is at::get_num_threads(), which also applies torch's setting to a new thread.
    names = ("GOMP_parallel", "omp_get_thread_num", "_ZN2at15get_num_threadsEv")
    try:
        library = ctypes.CDLL(library_path)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
    except (OSError, AttributeError):
        return None


@functools.cache
def _is_forked_copy() -> bool:
    """Linux knows of a fork that came before this module was imported."""
    try:
        return bool(
            int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC
        )
    except OSError:
        return False


def refresh() -> None:
    """Tells native code the settings. It asks again whenever a module has been imported, which may be torch."""
    global _modules_seen
    if _modules_seen == len(sys.modules):
        return
    with compilation.lock:
        shared, openmp = native.runtime().state, _torch_threads()
        follows_torch = openmp is not None and not _explicit_count()
        count = _quota() if follows_torch else get_num_threads()
        shared[state.THREADS] = count
        shared[state.SPINS] = _SPINS if count <= _usable_cpus() else _SPINS_WHEN_CROWDED
        shared[state.MAIN_THREAD] = threading.main_thread().ident
        shared[state.OPENMP_THREAD_NUMBER] = openmp[1] if openmp else 0
        shared[state.OPENMP_PARALLEL] = openmp[0] if openmp else 0
        shared[state.TORCH_THREAD_COUNT] = openmp[2] if openmp and follows_torch else 0
        _share_tensor_type(shared)
        shared[state.MODULE_COUNT] = _modules_seen = len(sys.modules)


def _share_tensor_type(shared: Any) -> None:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if capsule := getattr(tensor, "__dlpack_c_exchange_api__", None):
        table = (ctypes.c_size_t * (_VIEW_FUNCTION + 1)).from_address(
            capsule_pointer(capsule, b"dlpack_exchange_api")
        )
        shared[state.TENSOR_VIEW] = table[_VIEW_FUNCTION]
        shared[state.TENSOR_TYPE] = id(tensor) if table[_VIEW_FUNCTION] else 0


def _after_fork() -> None:
    """The child has none of the parent's threads, and OpenMP would wait for them forever."""
    global _was_forked, _modules_seen
    _was_forked, _modules_seen = True, -1
    if native.is_loaded():
        for field in (state.MODULE_COUNT, state.WORKERS_STARTED, state.POOL_TAKEN, state.GATE):
            native.runtime().state[field] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
