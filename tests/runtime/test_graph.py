import concurrent.futures
import copy
import gc
import weakref

import numpy as np
import pytest
from runtime.samples import adder, check, pick

import tegula
import tegula.tile as ct
from tegula.errors import CaptureError
from tegula.runtime import native
from tegula.runtime.arrays import as_numpy
from tegula.runtime.program import Program

add_one = adder(1)


def increment(y, x):
    add_one(ct.partition(y, (64,)), x)


def test_a_capture_runs_its_work_and_a_replay_reads_new_contents(backend, python_launches):
    x, y = np.zeros(200, np.int32), np.zeros(200, np.int32)
    for _ in range(3):
        increment(y, x)
    with tegula.capture() as graph:
        increment(y, x)
        increment(y, y)
    assert (len(graph), y[-1]) == (2, 2)
    python_launches.clear()
    x += 10
    graph.replay()
    assert y.tolist() == [12] * 200
    assert not python_launches


def test_a_replay_is_one_native_call(monkeypatch, four_threads):
    x, calls, run = np.zeros(1 << 18, np.int32), [], native.runtime().run_program
    monkeypatch.setattr(native.runtime(), "run_program", lambda *values: calls.append(1) or run(*values))
    with tegula.capture() as graph:
        for _ in range(50):
            increment(x, x)
    graph.replay()
    assert (x == 100).all() and calls == [1]


def test_a_graph_owns_its_temporaries():
    x, y, temporary = (np.zeros(64, np.int32) for _ in range(3))
    alive = weakref.ref(temporary)
    with tegula.capture() as graph:
        increment(temporary, x)
        increment(y, temporary)
    del temporary
    gc.collect()
    assert alive() is not None
    del graph
    assert alive() is None


def test_a_graph_keeps_tensors_and_lists_of_arrays(torch):
    @ct.kernel
    def add_both(out: ct.Partition, pair):
        out.store(ct.load(pair[0], (0,), (64,)) + ct.load(pair[1], (0,), (64,)))

    x, y = torch.zeros(64), torch.zeros(64)
    with tegula.capture() as graph:
        add_both(ct.partition(y, (64,)), [x, torch.ones(64)])
    litter = [torch.full((64,), 9.0) for _ in range(50)] + [np.full(2, 9) for _ in range(50)]
    x += 2
    graph.replay()
    assert y.tolist() == [3] * 64
    del litter


def test_a_failure_in_a_replay_is_raised_and_stops_the_later_launches():
    ids, before, after = np.zeros(1, np.int32), np.zeros(64, np.int32), np.zeros(64, np.int32)
    with tegula.capture() as graph:
        increment(before, before)
        ct.launch(None, (1,), pick, (np.zeros(4096), np.ones(4096), ids))
        increment(after, after)
    ids[0] = 55
    with pytest.raises(ct.BoundsError, match="55"):
        graph.replay()
    assert (before[0], after[0]) == (2, 1)


def test_a_replay_can_be_captured_or_given_to_a_stream():
    x = np.zeros(64, np.int32)
    with tegula.capture() as inner:
        increment(x, x)
    with tegula.capture() as outer:
        inner.replay()
        inner.replay()
    tegula.Stream().submit(outer.replay).result(120)
    assert x[0] == 5


def test_other_threads_are_not_recorded():
    with tegula.capture() as graph, concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(check, add_one).result()
    assert len(graph) == 0
    graph.replay()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda graph: tegula.Stream().submit(int),
        lambda graph: tegula.capture().__enter__(),
        lambda graph: graph.replay(),
    ],
    ids=["a stream", "a nested capture", "an early replay"],
)
def test_what_cannot_be_replayed_is_refused_and_spoils_the_graph(misuse, python_launches):
    with pytest.raises(CaptureError), tegula.capture() as graph:
        misuse(graph)
    with pytest.raises(CaptureError, match="without an error"):
        graph.replay()
    for _ in range(3):
        python_launches.clear()
        check(add_one)
    assert not python_launches


@pytest.mark.parametrize("inference", [False, True])
def test_torchs_work_between_kernels_is_replayed(torch, inference):
    def block(x, norm):
        y = norm(torch.nn.functional.gelu(norm(x.t().contiguous())))
        return (torch.zeros(8, 4).add_(y) * 2)[1:]

    with torch.inference_mode(inference):
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
        with tegula.capture() as graph:
            y = block(x, tegula.ops.layer_norm)
        x.mul_(x)
    graph.replay()
    torch.testing.assert_close(y, block(x, lambda x: torch.nn.functional.layer_norm(x, (4,))))


def test_a_number_that_python_took_from_a_tensor_must_stay_the_same(torch):
    x = torch.ones(4)
    with tegula.capture() as graph:
        tegula.ops.rms_norm(x, eps=x.sum().item())
    graph.replay()
    x += 1
    with pytest.raises(CaptureError, match="another shape or number"):
        graph.replay()


def test_a_replay_within_a_capture_repeats_torchs_work_once(torch):
    x = torch.zeros(1)
    with tegula.capture() as inner:
        x += 1
    with tegula.capture() as outer:
        inner.replay()
    outer.replay()
    assert x.item() == 3


@pytest.mark.parametrize("use", ["op", "launch", "earlier view"])
@pytest.mark.parametrize(
    "move",
    [lambda o: o.share_memory_(), lambda o: o.resize_(1 << 20), lambda o: o.untyped_storage().resize_(0)],
    ids=["share_memory_", "resize_", "storage freed"],
)
def test_a_replay_refuses_a_tensor_that_has_moved(torch, use, move):
    x, out = torch.ones(64), torch.empty(64)
    view = as_numpy(out, "out")
    with tegula.capture() as graph:
        tegula.ops.softmax(x, out=out) if use == "op" else increment(out if use == "launch" else view, x)
    version = out._version
    graph.replay()
    assert out._version > version
    move(out)
    with pytest.raises(CaptureError, match="resized or moved"):
        graph.replay()


def test_a_tensor_that_moves_during_the_capture_spoils_it(torch):
    out = torch.empty(64)
    with pytest.raises(CaptureError, match="resized or moved"), tegula.capture():
        tegula.ops.softmax(torch.ones(64), out=out).resize_(1 << 20)


def test_accelerated_layers_around_torchs_own_are_replayed_right(torch):
    nn = torch.nn
    stock, x = nn.Sequential(nn.RMSNorm(512), nn.GELU(), nn.RMSNorm(512)), torch.ones(256, 512)
    model = tegula.torch.accelerate(copy.deepcopy(stock))
    with torch.no_grad(), tegula.capture() as graph:
        y = model(x)
    x.normal_(generator=torch.Generator().manual_seed(0))
    graph.replay()
    torch.testing.assert_close(y, stock(x))
    assert [isinstance(part, Program) for part in graph._parts] == [True, False, True]
