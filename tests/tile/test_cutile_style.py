"""GPU-style kernels, on shapes that no tile divides, against torch."""

import pytest
from tile import cutile_style as kernels

import tegula.tile as ct

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def torch(need):
    module = need.module("torch")
    module.manual_seed(0)
    return module


@pytest.mark.parametrize(("dtype", "blocks", "error"), [("float32", 3, 0.03), ("bfloat16", 99, 0.2)])
def test_a_persistent_banded_matmul_matches_torch(torch, dtype, blocks, error):
    a, b, c = (torch.randn(shape).to(getattr(torch, dtype)) for shape in ((600, 70), (70, 150), (600, 150)))
    ct.launch(None, (blocks, 1, 1), kernels.matmul, (a, b, c, 128, 128, 32))
    torch.testing.assert_close(c.double(), a.double() @ b.double(), atol=error, rtol=0)


def test_a_transpose_matches_torch(torch):
    x, y = torch.randn(70, 45).half(), torch.empty(45, 70).half()
    ct.launch(None, (3, 3), kernels.transpose, (x, y, 32, 16))
    assert torch.equal(y, x.T)


def test_layer_norm_and_its_atomic_backward_match_torch(torch):
    rows, width = 150, 300
    x, grad, y, dx = torch.randn(4, rows, width) + 1
    weight, bias = torch.randn(2, width)
    (means, scales), (dweight, dbias) = torch.empty(2, rows), torch.zeros(2, width)
    ct.launch(None, (rows,), kernels.layer_norm, (x, weight, bias, y, means, scales, 1e-5, 128))
    arguments = (grad, x, weight, means, scales, dx, dweight, dbias, torch.zeros(1, dtype=torch.int32), 128)
    ct.launch(None, (rows,), kernels.layer_norm_backward, arguments)
    leaves = [tensor.double().requires_grad_() for tensor in (x, weight, bias)]
    expected = torch.nn.functional.layer_norm(leaves[0], (width,), *leaves[1:])
    wanted = [expected, *torch.autograd.grad(expected, leaves, grad.double())]
    torch.testing.assert_close([y, dx, dweight, dbias], wanted, atol=1e-4, rtol=1e-5, check_dtype=False)


@pytest.mark.parametrize(("causal", "dtype", "error"), [(True, "float32", 1e-5), (False, "float16", 2e-3)])
def test_grouped_query_attention_matches_torch(torch, causal, dtype, error):
    q, k, v, out = (torch.randn(2, heads, 150, 32).to(getattr(torch, dtype)) for heads in (4, 2, 2, 4))
    ct.launch(None, (3, 4, 2), kernels.attention, (q, k, v, out, 32**-0.5, 32, 64, 32, causal))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True
    )
    torch.testing.assert_close(out.double(), expected, atol=error, rtol=0)


def test_a_mixture_of_experts_matches_torch(torch):
    x, experts, y = torch.randn(37, 50), torch.randn(5, 40, 50), torch.zeros(37, 40)
    gates, ids = torch.randn(37, 5).softmax(-1).topk(2)
    groups = [(e, part) for e in range(5) for part in (ids.flatten() == e).nonzero().flatten().split(8)]
    slots = torch.cat([torch.nn.functional.pad(part, (0, 8 - len(part)), value=-1) for _, part in groups])
    owners = torch.tensor([expert for expert, _ in groups])
    arguments = (x, experts, gates.flatten(), slots.int(), owners.int(), y, 2, 8, 32, 16)
    ct.launch(None, (len(groups), 2), kernels.mix_experts, arguments)
    torch.testing.assert_close(y, torch.einsum("tk,tcnk,tc->tn", x, experts[ids], gates), atol=1e-4, rtol=0)


def test_a_fourier_transform_matches_torch(torch):
    x, y = torch.randn(2, 7, 8, 2)
    matrix = torch.view_as_real(torch.fft.fft(torch.eye(8)))
    ct.launch(None, (2,), kernels.complex_transform, (x, matrix, y, 4, 8))
    torch.testing.assert_close(torch.view_as_complex(y), torch.fft.fft(torch.view_as_complex(x)))
