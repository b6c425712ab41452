import mmap
import sys

import numpy as np
import pytest
from devices.fake import Device

import tegula
import tegula.tile as ct
from tegula import DeviceArray, Spec, dispatch, ops, quant, to_device
from tegula.dispatch import InvalidCall, NoKernelError, Platform, Precision, Problem, registry
from tegula.runtime import devices

NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)


def codes(receipt):
    return {each.name: each.rejection_code for each in receipt.candidates}


@pytest.fixture
def doubled():
    """An op with nothing but its reference."""

    @dispatch.define(reference=lambda x: 2.0 * x, samples=lambda draw: [{"x": draw.floats((8,))}])
    def doubled(x):
        return Problem({"N": x.size}, {"y": Spec(x.shape, x.dtype)})

    yield doubled
    del registry.definitions["doubled"]


@ct.kernel
def twice(out: ct.Partition, x):
    out.store(2 * ct.load(x, out.index, out.tile_shape))


def run_twice(x, *, out, width):
    twice(ct.partition(out, width), x)


def test_an_op_keeps_its_data_on_the_device_and_plans_once(fake, caplog):
    with caplog.at_level("INFO", "tegula.dispatch"):
        results = [ops.softmax(to_device(X, "wgpu")) for _ in range(2)]
    assert (type(results[1]), fake.transfers, len(caplog.records)) == (DeviceArray, 2, 1)
    np.testing.assert_allclose(results[1], ops.softmax(X), rtol=1e-6)


def test_an_op_s_launches_go_as_one_batch(fake):
    x = to_device(X.reshape(2, 3, 4), "wgpu").swapaxes(0, 1)
    ops.softmax(x, out=np.empty_like(x))
    assert fake.batches == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.gated(x, X), "`gate` is on wgpu, but `up` is on cpu"),
        (lambda x: ops.gated(x, x, out=X.copy()), "`out` is on cpu, but the arguments are on wgpu"),
        (lambda x: ops.gated(X, X, out=x), "`out` is on wgpu, but the arguments are on cpu"),
        (lambda x: ops.linear(x, quant.pack(X)), "`x` is on wgpu, but `weight` is on cpu"),
        (lambda x: ops.linear(X, to_device(quant.pack(X), "wgpu")), "`x` is on cpu, but `weight` is on wgpu"),
    ],
)
def test_mixed_devices_are_refused_also_after_a_good_call(fake, call, message):
    x = to_device(X, "wgpu")
    ops.gated(x, x), ops.gated(x, x, out=np.empty_like(x)), ops.gated(X, X, out=X.copy())
    with pytest.raises(InvalidCall, match=message):
        call(x)


def test_ids_and_overlaps_are_checked_as_on_the_host(fake):
    x = to_device(X, "wgpu")
    with pytest.raises(IndexError, match="must lie from 0 to 2, but holds 3"):
        ops.embedding(to_device(np.array([1, 3]), "wgpu"), x)
    with pytest.raises(ValueError, match="`out` overlaps `x`"):
        ops.softmax(x[1:], out=x[:-1])


def test_the_reference_runs_for_a_gpu_only_when_it_is_named(fake, doubled, monkeypatch):
    x = to_device(X, "wgpu")
    with pytest.raises(NoKernelError, match="on wgpu it runs only when it is named"):
        doubled(x)
    result = doubled(x, kernel="reference")
    assert (result.device, np.asarray(result).tolist()) == ("wgpu", (2 * X).tolist())
    ops.affine_(x[:, ::2], 0, 5, kernel="reference")
    assert np.asarray(x)[0].tolist()[:3] == [5, X[0, 1], 5]
    with pytest.warns(tegula.TegulaWarning, match="falling back"):
        doubled(X)
    monkeypatch.setenv("TEGULA_BACKEND", "wgpu")
    with pytest.raises(NoKernelError):
        doubled(X)


def test_a_kernel_declares_its_tiles_and_precision_for_each_device(install, doubled):
    fake = install(Device("wgpu"))
    install(Device("triton"))
    on_wgpu = {"configs": lambda call: [{"width": 4}], "precision": Precision(max_relative=1e-6)}
    dispatch.register(
        doubled,
        name="k",
        configs=lambda call: [{"width": 256}],
        precision=Precision(max_relative=0),
        also_on={"wgpu": on_wgpu},
    )(run_twice)
    cpu, wgpu, triton = (
        dispatch.explain(doubled, Spec(8, "float32", device=name)) for name in ("cpu", "wgpu", "cuda")
    )
    assert (cpu.config, wgpu.config, wgpu.platform.model) == ({"width": 256}, {"width": 4}, "Fake")
    assert wgpu.candidates[0].precision.max_relative == 1e-6
    assert codes(triton) == {"k": "wrong_platform", "reference": "wrong_platform"}
    x = to_device(X[0], "wgpu")
    assert np.asarray(dispatch.select(doubled, x)(x)).tolist() == (2 * X[0]).tolist()
    assert [(v.passed, v.cases) for v in dispatch.verify(doubled, device="wgpu")] == [(True, 8)]
    assert fake.batches == [1] * (1 + 8)


def test_verifying_on_a_device_finds_an_output_that_was_not_written(fake, doubled):
    dispatch.register(doubled, name="idle", also_on={"wgpu": {}})(lambda x, *, out: None)
    assert "relative error was inf" in dispatch.verify(doubled, device="wgpu")[0].failures[0]


@pytest.mark.parametrize("capturable", [True, False])
def test_the_variable_admits_a_host_kernel_only_if_all_its_work_is_launches(
    fake, doubled, capturable, monkeypatch
):
    declared = {"precision": Precision(max_relative=0), "configs": lambda call: [{"width": 4}]}
    dispatch.register(doubled, name="k", capturable=capturable, **declared)(run_twice)
    monkeypatch.setenv("TEGULA_BACKEND", "wgpu")
    assert dispatch.explain(doubled, X[0]).executable == capturable


def test_the_variable_changes_the_tiles_of_a_call_that_has_a_plan(fake, monkeypatch):
    with tegula.profile():
        expected = ops.linear(X, X)
    monkeypatch.setenv("TEGULA_BACKEND", "wgpu")
    np.testing.assert_allclose(ops.linear(X, X), expected, rtol=1e-5)
    span = dispatch.explain(ops.linear, X, X).config["span"]
    assert {op.operands[0].shape[-1] for op in fake.kernels[0].walk() if op.kind == "mma"} == {span}


def test_a_gpu_that_is_only_described_gets_the_built_in_kernels():
    x, weight = Spec((1, 256), "float16", device="cuda:0"), quant.PackedSpec((64, 256), "q4_0", device="cuda")
    receipt = dispatch.explain(ops.linear, x, weight, platform=Platform("cuda", "nvidia", "sm", 90))
    assert receipt.selected.startswith("tile_") and codes(receipt)["reference"] == "wrong_platform"


def test_a_call_past_the_adapter_s_limit_is_split_by_rows(install, rng):
    fake = install(Device(array_bytes=1024))
    x, weight = rng.standard_normal((21, 32), np.float32), rng.standard_normal((8, 32), np.float32)
    y = ops.linear(to_device(x, "wgpu"), to_device(weight, "wgpu"))
    assert sum(fake.batches) == 3
    np.testing.assert_allclose(y, x @ weight.T, atol=1e-4)


@pytest.mark.parametrize("mask_shape", [(4, 4), (4, 1, 4, 4), (1, 1, 4, 4)])
def test_a_mask_is_split_only_along_the_batch(install, mask_shape, rng):
    install(Device(array_bytes=256))
    q, mask = rng.standard_normal((4, 1, 4, 16), np.float32), rng.random(mask_shape) < 0.7
    arrays = [to_device(x, "wgpu") for x in (q, q, q, mask)]
    expected = ops.attention.definition.reference(q, q, q, mask=mask)
    np.testing.assert_allclose(ops.attention(*arrays[:3], mask=arrays[3]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("x", "weight", "sentence"),
    [
        ((2, 32), (9, 32), "`weight` spans 1,152 bytes, but Fake takes at most 1,024"),
        ((2, 9, 32), (1, 32), "one row of `x` spans 1,152 bytes"),
        ((2, 16, 1), (17, 1), "one row of the result y spans 1,088 bytes"),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_numbers(install, x, weight, sentence):
    install(Device(array_bytes=1024))
    receipt = dispatch.explain(ops.linear, *(Spec(shape, "float32", device="wgpu") for shape in (x, weight)))
    assert (receipt.executable, codes(receipt)["tile_plain"]) == (False, "device_limit")
    assert sentence in str(receipt)
    assert dispatch.Receipt.from_json(receipt.to_json()) == receipt


def test_a_thinly_spread_host_array_is_gathered(gpu, monkeypatch):
    monkeypatch.setenv("TEGULA_BACKEND", gpu)
    table = np.ndarray(
        (3, 4), np.float32, mmap.mmap(-1, 2**33 + 16, mmap.MAP_PRIVATE | NO_RESERVE), 0, (2**32, 4)
    )
    table[2] = 1, 2, 3, 4
    assert ops.embedding(np.array([2]), table).tolist() == [[1, 2, 3, 4]]


def test_tuning_and_a_saved_profile_stay_on_the_device(fake, tmp_path):
    x, weight = to_device(X, "wgpu"), to_device(quant.pack(X), "wgpu")
    with tegula.profile() as profile, dispatch.policy(strategy="autotune", tuning_budget=0.01):
        ops.affine_(x, 1, 1), ops.linear(x, weight)
    assert np.asarray(x).tolist() == (X + 1).tolist()
    assert "tuned" in dispatch.explain(ops.linear, x, weight).reason
    assert "tuned" not in dispatch.explain(ops.linear, X, quant.pack(X)).reason
    profile.save(tmp_path / "profile.json")
    fake.batches = []
    assert dispatch.warmup(dispatch.Profile.load(tmp_path / "profile.json")) == 2
    assert fake.batches == [1, 1]
    dispatch.clear_tuning()


def test_a_missing_device_is_explained(monkeypatch):
    monkeypatch.setattr(devices, "opened", {})
    receipt = dispatch.explain(ops.softmax, Spec(4, "float32", device="tpu"))
    assert not receipt.executable and "`x` is on tpu, but there is no device 'tpu'" in receipt.reason
