"""Kernels and checks that the runtime's tests share, also with the processes that they start."""

import itertools
import os
import time
from pathlib import Path

import numpy as np

import tegula.tile as ct

_amounts = itertools.count(1_000_000)


def adder(amount):
    @ct.kernel
    def add(out: ct.Partition, x):
        out.store(ct.load(x, out.index, out.tile_shape) + amount)

    add.amount = amount
    return add


def new_adder():
    """One whose code this process has never seen."""
    return adder(next(_amounts))


def check(add, size=64):
    """Launches an adder. From about a million elements, it runs on several threads."""
    x = np.arange(size, dtype=np.int32)
    y = np.zeros_like(x)
    add(ct.partition(y, (64,)), x)
    assert np.array_equal(y, x + add.amount)


def check_in_parallel(add):
    check(add, 1 << 20)


@ct.kernel
def copy(out: ct.Partition, x):
    out.store(ct.load(x, out.index, out.tile_shape))


@ct.kernel
def meet(arrived, wanted, free_blocks):
    """Counts each block in. All but the first `free_blocks` then wait until the count is `wanted`."""
    ct.atomic_add(arrived, (0,), 1)
    if ct.bid(0) >= free_blocks:
        while ct.atomic_add(arrived, (0,), 0) < wanted:
            pass


@ct.kernel
def pick(out, table, ids):
    """Fails in the block whose id is out of range."""
    number = ct.load(ids, (ct.bid(0),), ())
    ct.store(out, (ct.bid(0),), ct.load(table, (number,), (4096,)))


def meet_on(threads):
    """Ends only if this many threads run at once."""
    ct.launch(None, (threads,), meet, (np.zeros(1, np.int32), threads, 0))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def check_copy(kernel):
    kernel(ct.partition(out := np.zeros(3), 2), np.arange(3.0))
    return out.tolist()
