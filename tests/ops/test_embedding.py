import numpy as np
import pytest

import tegula
from tegula import ops, quant


def test_rows_match_torch_and_come_back_as_tensors(need, rng):
    torch = need.module("torch")
    table, ids = torch.from_numpy(rng.standard_normal((9, 20))).bfloat16(), torch.tensor([[8, 0], [3, 3]])
    for kernel in ("tile", "reference"):
        assert torch.equal(
            ops.embedding(ids, table, kernel=kernel), torch.nn.functional.embedding(ids, table)
        )


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
@pytest.mark.parametrize("packing", [lambda table: table, lambda table: quant.quantize(table, "q8_0")])
def test_a_bad_id_raises_before_any_write(bad, packing):
    out = np.full((2, 32), 7, np.float32)
    with pytest.raises(IndexError, match=f"embedding: `ids` must lie from 0 to 4, but holds {bad}"):
        ops.embedding(np.array([0, bad]), packing(np.ones((5, 32), np.float32)), out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("packing", [lambda table: table, lambda table: quant.quantize(table, "q8_0")])
def test_a_replay_reads_new_ids_and_still_refuses_bad_ones(packing):
    table, ids = packing(np.repeat(np.arange(5, dtype=np.float32)[:, None] * 127, 32, axis=1)), np.array([1])
    with tegula.capture() as graph:
        rows = ops.embedding(ids, table)
    ids[0] = 4
    graph.replay()
    assert (rows == 4 * 127).all()
    ids[0] = 5
    with pytest.raises(IndexError):
        graph.replay()
