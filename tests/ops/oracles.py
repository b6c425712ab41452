"""Compares ops with PyTorch, and with themselves on other strides."""

import numpy as np
import pytest

from tegula.dispatch.running import as_outputs

KERNELS = pytest.mark.parametrize("kernel", ["reference", "tile"])


def with_gradients(torch, function, grad, *arrays):
    """The result of `function` and, by autograd, the gradient of each array."""
    leaves = [None if array is None else torch.tensor(array, requires_grad=True) for array in arrays]
    result = function(*leaves)
    result.backward(torch.tensor(grad))
    return result.detach().numpy(), *(None if leaf is None else leaf.grad.numpy() for leaf in leaves)


def assert_close(results, expected, tolerance=1e-10):
    for result, truth in zip(as_outputs(results), as_outputs(expected), strict=True):
        if truth is None:
            assert result is None
        else:
            assert result.shape == np.shape(truth)
            np.testing.assert_allclose(np.asarray(result, np.float64), truth, tolerance, tolerance)


def _mapped(array, folder):
    np.save(folder / "array.npy", array)
    return np.load(folder / "array.npy", mmap_mode="r")


_VIEWS = {
    "transposed": lambda array, _: np.asfortranarray(array),
    "every second": lambda array, _: array.repeat(2, -1)[..., ::2],
    "reversed": lambda array, _: array[::-1, ..., ::-1],
    "broadcast": lambda array, _: np.broadcast_to(array[..., :1], array.shape),
    "read-only map": _mapped,
}
VIEWS = pytest.mark.parametrize("view", _VIEWS.values(), ids=list(_VIEWS))


def assert_strides_do_not_matter(function, strided):
    assert_close(function(strided), function(np.ascontiguousarray(strided)), 1e-5)


def distant_rows(folder, rows):
    """The three `rows` in a sparse file, 2**30 elements apart."""
    memory = np.memmap(folder / "sparse", rows.dtype, "w+", shape=2**31 + rows.shape[1])
    strides = (2**30 * rows.itemsize, rows.itemsize)
    distant = np.lib.stride_tricks.as_strided(memory, rows.shape, strides)
    distant[...] = rows
    return distant
