import numpy as np
import pytest

from tegula.runtime.signature_key import call_key


def test_addresses_and_contents_do_not_count(torch):
    def values(fill):
        return np.full((2, 3), fill), (torch.full((4,), fill), np.empty((0, 3)), torch.empty(0)), int("1000")

    first, second = values(1.0), values(2.0)
    assert call_key(first) == call_key(second) is not None


def test_all_else_counts(torch):
    x, t = np.zeros((4, 4), np.int8), torch.zeros(4, 4, dtype=torch.int8)
    arrays = [
        x,
        x.T,
        x[:2],
        x[:0],
        x[:0, :2],
        x[0],
        x[0, 0, ...],
        x.view(np.uint8),
        np.broadcast_to(x, x.shape),
    ]
    arrays += [np.zeros(4, "<f4"), np.zeros(4, ">f4"), t, t.T, t[:0], t.bool(), t.half(), t.bfloat16()]
    others = [0, 1, 2**40, 0.0, -0.0, 1.0, False, True, None, "a", "b", (), ((),), (0,), ((0,), 0), ((0, 0),)]
    keys = [call_key((value,)) for value in arrays + others]
    assert None not in keys
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("values", [(2**64,), (np.zeros((1,) * 9),), (1,) * 1000, (np.zeros(2),) * 1000])
def test_what_does_not_fit_has_no_key(values):
    assert call_key(values) is None


def test_a_tensor_outside_host_memory_has_no_key(torch):
    assert call_key((torch.empty(2, device="meta"),)) is None


def test_torch_is_noticed_when_it_is_imported_late(python, torch):
    python("""
        from tegula.runtime.signature_key import call_key
        add = adder(1)
        for _ in range(3):
            check(add)
        assert call_key(())
        import torch
        x, y, z = torch.arange(64).int(), np.zeros(64, np.int32), torch.zeros(64).int()
        assert call_key((x,)) == call_key((z,)) is not None
        for _ in range(3):
            add(ct.partition(y, (64,)), x)
            assert y[-1] == 64
    """)
