import asyncio
import concurrent.futures
import contextvars
import gc
import threading
import weakref

import numpy as np
import pytest
from runtime.samples import adder, meet, pick, wait_until

import tegula
import tegula.tile as ct

add_one = adder(1)


def incremented(x):
    y = np.empty_like(x)
    add_one(ct.partition(y, (64,)), x)
    return y


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def test_work_runs_in_order_and_in_the_background(gate):
    x, order = np.zeros(64, np.int32), []
    with tegula.Stream() as stream:
        stream.submit(gate.wait)
        for _ in range(20):
            last = ct.launch(stream, None, add_one, (ct.partition(x, (64,)), x))
            stream.submit(lambda: order.append(x[0]))
        assert not last.done() and not x.any()
        gate.set()
    assert order == list(range(1, 21))


def test_a_running_kernel_leaves_python_free():
    arrived = np.zeros(1, np.int32)
    running = ct.launch(tegula.Stream(), (1,), meet, (arrived, 2, 0))
    wait_until(arrived.any)
    ct.launch(None, (1,), meet, (arrived, 2, 0))
    assert running.result(120) is None


def test_futures_chain_and_join_across_streams(gate):
    left, right = tegula.Stream(), tegula.Stream()
    left.submit(gate.wait)
    shared = left.submit(incremented, np.zeros(64, np.int32))
    branches = [right.submit(incremented, shared), left.submit(incremented, x=shared)]
    joined = right.submit(sum, branches)
    launched = ct.launch(left, None, add_one, (ct.partition(joined, (64,)), joined))
    gate.set()
    assert not concurrent.futures.wait([launched, joined], 120).not_done
    assert joined.result().tolist() == [5] * 64


def test_futures_can_be_awaited():
    async def main():
        stream = tegula.Stream()
        with pytest.raises(ZeroDivisionError):
            await stream.submit(divmod, 1, 0)
        stream.synchronize()
        return await asyncio.gather(*(stream.submit(incremented, np.full(64, n, np.int32)) for n in range(3)))

    assert [y[0] for y in asyncio.run(main())] == [1, 2, 3]


def test_an_error_reaches_its_dependents_and_no_other_work():
    first, second, ran = tegula.Stream(), tegula.Stream(), []
    failed = ct.launch(first, (1,), pick, (np.zeros(4096), np.ones(4096), np.ones(1, np.int32)))
    dependent = second.submit(ran.append, second.submit(ran.append, failed))
    assert first.submit(int, "7").result(120) == 7
    assert isinstance(dependent.exception(120), ct.BoundsError)
    assert not ran


def test_synchronize_raises_an_error_that_nobody_saw_once():
    stream = tegula.Stream()
    stream.submit(int, "seen").exception()
    stream.submit(divmod, 1, 0)
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
    stream.synchronize()


def test_cancelled_work_never_runs_and_nor_do_its_dependents(gate):
    stream, ran = tegula.Stream(), []
    stream.submit(gate.wait)
    cancelled = stream.submit(ran.append, 1)
    dependent = stream.submit(ran.append, cancelled)
    assert cancelled.cancel()
    gate.set()
    assert isinstance(dependent.exception(120), concurrent.futures.CancelledError)
    assert not ran


def test_work_cannot_wait_for_its_own_stream():
    stream = tegula.Stream()
    with pytest.raises(tegula.TegulaError, match="cannot wait"):
        stream.submit(stream.synchronize).result(120)


def test_arrays_live_until_their_work_ends_and_no_longer(gate):
    stream, x, y = tegula.Stream(), np.full(64, 4, np.int32), np.zeros(64, np.int32)
    stream.submit(gate.wait)
    future, alive = ct.launch(stream, None, add_one, (ct.partition(y, (64,)), x)), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    gate.set()
    stream.synchronize()
    assert future.done() and y[0] == 5
    assert alive() is None


def test_a_dropped_stream_finishes_its_work_and_ends_its_thread(gate):
    stream = tegula.Stream()
    stream.submit(gate.wait)
    future = stream.submit(threading.current_thread)
    del stream
    gate.set()
    thread = future.result(120)
    wait_until(lambda: not thread.is_alive())


def test_work_sees_the_context_in_which_it_was_submitted():
    setting, stream = contextvars.ContextVar("setting"), tegula.Stream()
    futures = [(setting.set(number), stream.submit(setting.get))[1] for number in range(3)]
    assert [future.result(120) for future in futures] == [0, 1, 2]


def test_a_stream_works_after_a_fork_and_drains_at_exit(python):
    script = """
        stream = tegula.Stream()
        stream.submit(check, adder(5)).result()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            stream.submit(check_in_parallel, adder(5)).result()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        stream.submit(threading.main_thread().join, 1)
        stream.submit(print, stream.submit(check, adder(-os.getpid())))
    """
    assert python(script) == "None"


def test_an_error_that_nobody_collects_is_logged_once(caplog):
    gc.collect()
    caplog.clear()
    stream = tegula.Stream()
    stream.submit(int, "seen").exception()
    stream.submit(divmod, 1, 0)
    stream.submit(int, "behind the first")
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
    tegula.Stream().submit({}.pop, "dropped")
    wait_until(lambda: (gc.collect(), caplog.records[1:])[1])
    assert [record.exc_info[0] for record in caplog.records] == [ValueError, KeyError]


def test_an_error_that_nobody_collects_is_shown_at_exit(python):
    python("""
        stream = tegula.Stream()
        kept = ct.launch(stream, (1,), pick, (np.zeros(4096), np.ones(4096), np.ones(1, np.int32)))
    """)
    assert python.errors.count("nobody collected") == python.errors.count("BoundsError") == 1


@pytest.mark.parametrize(
    "ending",
    [
        "time.sleep(120)",
        "with contextlib.suppress(KeyboardInterrupt): first.synchronize()",
        "with contextlib.suppress(KeyboardInterrupt), second: time.sleep(120)",
        "pass",
    ],
)
def test_ctrl_c_stops_endless_work_at_exit(ending, python):
    process = python.start(f"""
        import atexit, contextlib
        tegula.set_num_threads(2)
        first, second, arrived = tegula.Stream(), tegula.Stream(), np.zeros(1, np.int32)
        endless = ct.launch(first, (2,), meet, (arrived, 9, 0))
        first.submit(print, "queued")
        second.submit(print, endless)
        atexit.register(lambda: print(type(endless.exception(0)).__name__))
        wait_until(lambda: arrived[0] == 2)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        {ending}
    """)
    printed, errors = process.communicate(timeout=60)
    assert printed == "KeyboardInterrupt\n"
    assert "nobody collected" not in errors
