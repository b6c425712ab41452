import numpy as np
import pytest
from ops.oracles import KERNELS, assert_close, with_gradients

from tegula import ops


@KERNELS
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("half", [0, 3, 8])
def test_rope_and_its_gradient_match_torch(kernel, interleaved, half, rng, need):
    torch, (x, grad) = need.module("torch"), rng.standard_normal((2, 2, 3, 5, 16))
    cos, sin = rng.standard_normal((2, 2, 1, 5, half))

    def rotated(x):
        head, c, s = x[..., : 2 * half], torch.tensor(cos), torch.tensor(sin)
        a, b = (head[..., ::2], head[..., 1::2]) if interleaved else (head[..., :half], head[..., half:])
        turned = torch.stack((a * c - b * s, a * s + b * c), -1 if interleaved else -2).flatten(-2)
        return torch.cat((turned, x[..., 2 * half :]), -1)

    y, grad_x = with_gradients(torch, rotated, grad, x)
    assert_close(ops.rope(x, cos, sin, interleaved=interleaved, kernel=kernel), y)
    assert_close(ops.rope_backward(grad, x, cos, sin, interleaved=interleaved, kernel=kernel), grad_x)


def test_bad_arguments_are_named():
    x, table = np.ones((2, 6), np.float32), np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match="rope: `cos` rotates 8 features, but `x` has only 6"):
        ops.rope(x, table, table)
    with pytest.raises(ValueError, match=r"rope_backward: `cos` must broadcast to \(2, 2\), got .*\(4, 2\)"):
        ops.rope_backward(x, x, table.T, table.T)
