"""The caches of one process."""

import concurrent.futures
import gc
import threading
import weakref

import numpy as np
import pytest
from runtime.samples import adder, check, meet, new_adder, wait_until

import tegula
import tegula.tile as ct
from tegula import cache
from tegula.backends.cpu import jit
from tegula.runtime import compilation, disk

pytestmark = pytest.mark.usefixtures("cache_folder")

SPEC = tegula.Spec((64,), np.int32)
SPECS = (ct.partition(SPEC, (64,)), SPEC)


@pytest.fixture
def libraries(monkeypatch):
    """Weak references to the code that is loaded from now on. The cycle collector is kept from helping."""
    loaded, load = [], jit.Library

    def watched(*arguments):
        library = load(*arguments)
        loaded.append(weakref.ref(library))
        return library

    monkeypatch.setattr(jit, "Library", watched)
    gc.disable()
    yield loaded
    gc.enable()


def test_four_threads_compile_each_of_their_kernels_once(request):
    adders = [new_adder() for _ in range(100 if request.config.getoption("--full") else 25)]
    before, start = cache.stats(), threading.Barrier(4)

    def launch_all(order):
        start.wait()
        for add in adders[::order]:
            check(add)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(launch_all, (1, 1, -1, -1)))
    after = cache.stats()
    assert after.compiles - before.compiles == after.traces - before.traces == len(adders)
    assert after.disk_hits == before.disk_hits


def test_compiled_kernels_never_wait_for_another_threads_compile(monkeypatch):
    warm, entered, leave, build = new_adder(), threading.Event(), threading.Event(), jit.object_code
    warm.compile(*SPECS)
    monkeypatch.setattr(jit, "object_code", lambda *x: (entered.set(), leave.wait(), build(*x))[-1])

    def serve():
        for _ in range(3):
            check(warm)
        with tegula.capture() as graph:
            check(warm)
        graph.replay()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            compiling = pool.submit(check, new_adder())
            assert entered.wait(120)
            pool.submit(serve).result(120)
        finally:
            leave.set()
        compiling.result()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_compile_leaves_nothing_and_can_be_retried(error, monkeypatch):
    def fail(*_):
        raise error

    add, before = new_adder(), cache.stats().compiles
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(jit, "object_code", fail)
        check(add)
    assert not disk.listing() + disk.listing("*.tmp")
    assert not add.specialize(*SPECS).is_cached
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(check, add).result(120)
    assert cache.stats().compiles == before + 1


def test_keys_and_ir_come_without_a_compile(tmp_path):
    add, before = new_adder(), cache.stats().compiles
    found = add.specialize(*SPECS)
    x = np.zeros(128, np.int32)
    assert add.specialize(ct.partition(x, (64,)), x.copy()).memory_key == found.memory_key
    assert add.specialize(ct.partition(x, (32,)), x.copy()).memory_key != found.memory_key
    assert new_adder().specialize(*SPECS).disk_key != found.disk_key
    assert str(add.amount) in found.dump(tmp_path / "new" / "folder").read_text()
    assert (found.is_cached, cache.stats().compiles) == (False, before)
    check(add)
    cache.evict(add)
    assert add.specialize(*SPECS).is_cached
    assert [item.path.stem for item in disk.listing()] == [found.disk_key]


def test_the_time_of_each_stage_is_kept():
    add, before = new_adder(), cache.stats()
    timings = add.compile(*SPECS).timings
    assert min(timings.front_end, timings.back_end, timings.load) > 0
    assert cache.stats().back_end_seconds == pytest.approx(before.back_end_seconds + timings.back_end)
    cache.evict(add)
    timings = add.compile(*SPECS).timings
    assert timings.back_end == 0 < timings.load


def test_a_forbidden_compile_names_the_call_in_any_thread():
    warm, on_disk, cold = new_adder(), new_adder(), new_adder()
    warm.compile(*SPECS)
    check(on_disk)
    cache.evict(on_disk)
    with cache.forbid_compiles(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        check(warm)
        check(on_disk)
        with pytest.raises(compilation.CompileForbiddenError, match=r"add\(int32\[16n\] in tiles of \(64,\)"):
            pool.submit(check, cold).result()
    check(cold)


def test_the_environment_can_forbid_compiles(monkeypatch):
    monkeypatch.setenv("TEGULA_FORBID_COMPILES", "1")
    with pytest.raises(compilation.CompileForbiddenError):
        check(new_adder())


def test_eviction_takes_a_kernel_a_predicate_or_all():
    first, second = new_adder(), new_adder()
    cache.evict()
    for add in (first, second):
        check(add, 64)
        check(add, 65)
    assert cache.evict(first) == 2
    doomed, kept = second.specializations()
    assert cache.evict(lambda specialization: specialization is doomed) == 1
    assert cache.entries() == [kept]
    assert cache.evict() == 1
    assert disk.listing()
    cache.clear()
    assert not disk.listing()


def test_eviction_frees_the_code_and_forgets_the_probes(libraries):
    add = new_adder()
    for _ in range(3):
        check(add)
    assert libraries[0]() is not None
    cache.evict(add)
    assert libraries[0]() is None
    check(add)
    assert len(libraries) == 2


def test_kernels_with_the_same_ir_share_their_code(libraries):
    twins = adder(-77), adder(-77)
    for add in twins:
        check(add)
    cache.evict(twins[0])
    check(twins[1])
    assert len(libraries) == 1


@pytest.mark.parametrize("warm_launches", [0, 3])
def test_running_code_outlives_its_eviction(warm_launches, libraries):
    cache.evict(meet)
    gc.collect()
    for _ in range(warm_launches):
        ct.launch(None, (1,), meet, (np.zeros(1, np.int32), 1, 0))
    arrived = np.zeros(1, np.int32)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(ct.launch, None, (1,), meet, (arrived, 2, 0))
        try:
            wait_until(arrived.any)
            assert cache.evict(meet) == 1
            assert libraries[0]() is not None
        finally:
            ct.launch(None, (1,), meet, (arrived, 2, 1))
        running.result(120)
    cache.evict(meet)
    assert libraries[0]() is None


def test_captured_code_outlives_its_eviction(libraries):
    add, x, y = new_adder(), np.zeros(64, np.int32), np.zeros(64, np.int32)
    with tegula.capture() as graph:
        add(ct.partition(y, (64,)), x)
    cache.clear()
    x += 1
    graph.replay()
    assert y[0] == add.amount + 1
    del graph
    assert libraries[0]() is None


def test_launches_stay_right_while_another_thread_keeps_evicting(four_threads):
    add = new_adder()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        running = [pool.submit(lambda: [check(add, 1 << 16) for _ in range(300)]) for _ in range(2)]
        while concurrent.futures.wait(running, 0.001).not_done:
            cache.evict(add)
    assert [len(each.result()) for each in running] == [300, 300]
