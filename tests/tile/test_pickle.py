import copy
import multiprocessing
import pickle

import numpy as np
import pytest

import tegula.tile as ct


def plain(out, size: ct.Constant[int]):
    ct.store(out, 0, ct.full(size, ct.ensure_constant(ct.num_blocks(0)), ct.int32))


wrapped = ct.kernel(plain, constant_grid=True)


@ct.kernel(constant_grid=True)
def decorated(out, size: ct.Constant[int]):
    plain(out, size)


def filled(kernel):
    ct.launch(None, (1,), kernel, (out := np.zeros(4, np.int32), 3))
    return out.tolist()


@pytest.mark.parametrize("kernel", [decorated, wrapped, decorated.replace_hints(checks="in_place")])
def test_a_kernel_that_has_run_can_be_pickled_and_copied(kernel):
    assert filled(kernel) == [1, 1, 1, 0]
    for twin in (pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        assert (twin is kernel) == (kernel is decorated)
        assert filled(twin) == [1, 1, 1, 0]


def test_a_kernel_goes_to_a_new_process(monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "tests")
    from runtime.samples import check_copy, copy

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(check_copy, (copy,)) == [0, 1, 2]
