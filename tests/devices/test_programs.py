import gc
import weakref

import numpy as np
from runtime.test_program import N, chain, layer, vectors

from tegula import ops, quant, to_device
from tegula.runtime.tracing import Replayer


def test_one_program_takes_a_device_s_arrays_at_new_sizes(gpu):
    run = Replayer(chain, {0: (N,), 1: (N,)})
    for count in (32, 128, 32):
        out, x = (to_device(array, gpu)[16:] for array in vectors(count))
        for _ in range(2):
            run(out, x)
        np.testing.assert_array_equal(out, np.arange(16, count) + 10)
    assert [program.device for program in run.programs] == [gpu]
    run(*(arrays := vectors(16)))
    assert arrays[0][0] == 10


def test_a_program_is_prepared_once_and_keeps_no_argument(fake):
    run, arrays = Replayer(chain), [to_device(array, "wgpu") for array in vectors(32)]
    run(*arrays)
    prepared = run.programs[0]._device._latest
    run(*arrays)
    assert run.programs[0]._device._latest is prepared and np.asarray(arrays[0])[0] == 10
    storage = weakref.ref(arrays[0].storage)
    del arrays
    gc.collect()
    assert storage() is None and run.programs[0]._device._latest is None


def test_ops_and_their_checks_run_in_a_program(gpu, rng):
    table, weight = rng.standard_normal((2, 32, 64), np.float32)
    arguments = np.array([3, 1], np.int32), table, quant.quantize(weight, "q8_0"), table[0]
    layer(expected := np.empty((2, 32), np.float32), *arguments)
    out, *placed = (to_device(x, gpu) for x in (np.zeros_like(expected), *arguments))
    assert Replayer(layer).record((out, *placed))
    np.testing.assert_allclose(out, expected, atol=2e-3)


def test_a_repeated_op_call_is_a_program(fake):
    for number in range(12):
        x = np.arange(8, dtype=np.float32) * number
        np.testing.assert_allclose(ops.softmax(to_device(x, "wgpu")), ops.softmax(x), atol=1e-6)
    devices = {
        each.device for plan in ops.softmax.definition.plans.values() for each in plan.replayer.programs
    }
    assert devices == {"cpu", "wgpu"}
