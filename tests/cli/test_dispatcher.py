import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
from devices.fake import Device

import tegula
from tegula import dispatch, ops
from tegula.bench import harness
from tegula.cli import main
from tegula.dispatch import Precision, Receipt
from tegula.runtime import devices

GATED = "gated", "f32[2,64]", "f32[2,64]"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command, checks its exit status, and gives its output or its error message."""
    monkeypatch.setattr("warnings.formatwarning", warnings.formatwarning)

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["tegula", *map(str, words)])
        with pytest.raises(SystemExit) as caught:
            main()
        printed = capsys.readouterr().out
        if status == "error":
            assert printed == ""
            return caught.value.code
        assert caught.value.code == status
        return json.loads(printed, parse_constant=pytest.fail) if "--json" in words else printed

    yield run
    dispatch.clear_tuning()


@pytest.fixture
def planted():
    claim = Precision(max_relative=1e-6)
    reference = ops.gated.definition.reference
    dispatch.register(ops.gated, name="planted", precision=claim)(lambda *a, **k: 1.01 * reference(*a, **k))
    yield
    dispatch.unregister(ops.gated, "planted")


def test_info_gives_the_platform_the_roofline_and_the_back_ends(run):
    info = run("info", "--measure", "--json")
    assert (info["platform"]["threads"], info["backend"]) == (tegula.get_num_threads(), "cpu")
    table = run("info")
    assert f"{info['roofline']['flops_per_second'] / 1e9:.0f} GFLOP/s" in table
    assert "cpu (in use), interpreter" in table


def test_kernels_lists_every_kernel_or_one_op_s(run):
    listed = [(each["op"], each["name"], each["revision"]) for each in run("kernels", "--json")]
    assert listed == [(op, k.name, k.revision) for op in dispatch.ops() for k in dispatch.kernels(op)]
    rows = [line.split()[:2] for line in run("kernels", "Gated").splitlines()[1:]]
    assert rows == [["gated", kernel.name] for kernel in dispatch.kernels("gated")]


def test_explain_prints_the_receipt_for_the_typed_call(run):
    words = "explain", "linear", "x=bf16[1, 4096]", "Q4_0[64x4096]", "bias=none", "activation=silu"
    receipt = Receipt.from_json(json.dumps(run(*words, "--json")))
    assert receipt.call == "linear(x=bfloat16[1, 4096], weight=q4_0[64, 4096], activation='silu')"
    assert run(*words) == f"{receipt}\n"


def test_explain_passes_its_options_on(run):
    options = "--max-error", "0.01", "--objective", "latency", "--deterministic", "--regime", "prompt"
    receipt = run("explain", "linear", *options, "--cpu", "neoverse-n1", "--json")
    policy = receipt["policy"]
    assert (policy["max_error"], policy["objective"], policy["deterministic"]) == (0.01, "latency", True)
    assert (receipt["regime"], receipt["platform"]["architecture"]) == ("prompt", "aarch64")


def test_explain_exits_with_1_if_the_call_cannot_run(run):
    assert "bad_dimensions" in run("explain", "linear", "f32[1,8]", "f32[4,9]", status=1)


def test_verify_passes_true_claims(run):
    [verdict] = run("verify", "gated", "--limit", "1", "--json")
    assert (verdict["passed"], verdict["cases"]) == (True, 8)
    assert verdict["worst"]["max_relative"] <= verdict["claim"]["max_relative"]
    assert "holds" in run("verify", "gated", "--limit", "1")


def test_verify_exits_with_1_on_a_planted_false_claim(run, planted):
    verdicts = run("verify", "gated", "--limit", "1", "--json", status=1)
    assert [each["kernel"] for each in verdicts if not each["passed"]] == ["planted"]
    assert "above 1e-06" in " ".join(run("verify", "--kernel", "planted", status=1).split())


def test_bench_derives_its_rates_from_the_median(run, monkeypatch):
    monkeypatch.setattr(harness, "in_turns", lambda runs: [[1e-3, 2e-3, 3e-3]] * len(runs))
    words = "bench", "linear", "f32[100,100]", "f32[100,100]"
    first = run(*words, "--json")[0]
    figures = [first[name] for name in ("median_seconds", "spread_seconds", "gb_per_s", "gflop_per_s")]
    assert figures == pytest.approx([2e-3, 1e-3, 0.06, 1.0])
    roofline = run("info", "--json")["roofline"]
    shares = 1e9 / roofline["flops_per_second"], 0.06e9 / roofline["bytes_per_second"]
    assert first["roofline_share"] == pytest.approx(max(shares))
    assert run(*words).splitlines()[1].split()[:7] == [first["kernel"], "2", "ms", "1", "ms", "0.1", "1.0"]


def test_bench_refuses_to_time_a_wrong_kernel(run, planted):
    assert run("bench", *GATED, status="error").startswith("error: planted is wrong on gated(")


def test_tune_keeps_exports_and_imports_the_winner(run, planted, tmp_path):
    best, dropped = run("tune", *GATED, "--budget", "0.01", "--export", tmp_path / "t.json", "--json")
    assert (best["seconds"] > 0, dropped["kernel"], dropped["seconds"]) == (True, "planted", None)
    dispatch.clear_tuning()
    assert run("explain", *GATED, "--json")["selected"] == "planted"
    run("tune", "--import", tmp_path / "t.json")
    assert run("explain", *GATED, "--json")["selected"] == best["kernel"]


def test_tune_takes_a_profile(run, tmp_path):
    with tegula.profile() as profile:
        ops.gated(*np.ones((2, 2, 64), np.float32))
    profile.save(tmp_path / "profile.json")
    assert "gate=float32[2, 64]" in run("tune", "--profile", tmp_path / "profile.json", "--budget", "0.01")
    assert "when this shape was tuned" in run("explain", *GATED)


def test_plugins_says_when_there_are_none(run, monkeypatch):
    monkeypatch.setattr(dispatch, "plugins", list)
    assert (run("plugins"), run("plugins", "--json")) == ("No plugins are installed.\n", [])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("kernels liner", "did you mean 'linear'"),
        ("explain linear x=f32[1,8] wieght=f32[8,8]", "did you mean 'weight'"),
        ("explain linear x=f32[1,8]", "'weight'"),
        ("explain linear x=f33[1,8]", "unknown dtype or format 'f33'"),
        ("explain linear x=f32[1,-8]", "write a tensor like"),
        ("explain gated 1 2 3 4", "one argument too many"),
        ("explain linear --objective latancy", "did you mean 'latency'"),
        ("explain linear --max-error -1", "not negative"),
        ("explain linear --cpu nonesuch", "nonesuch"),
        ("verify gated --kernel tiel", "did you mean 'tile'"),
        ("bench linear f32[1,8] f32[4,9]", "must have the shape"),
        ("bench gated f32[0] f32[0]", "nothing to time"),
        ("bench gated f32[1] f32[1] activation={1:2}", "cannot be '{1:2}'"),
        ("tune", "name an op"),
        ("tune --profile absent.json", "absent.json"),
        ("tune --import absent.json", "absent.json"),
        ("tune --export absent/tuning.json", "absent"),
        ("tune gated --budget -1", "not negative"),
    ],
)
def test_a_mistake_gets_one_line(run, command, message):
    line = run(*command.split(), status="error")
    assert line.startswith("error: ") and message in line and "\n" not in line


def test_an_error_reaches_the_shell_as_status_1_without_a_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "tegula", "explain", "liner"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "error: unknown op 'liner'; did you mean 'linear'?\n")


def test_devices_shows_each_adapter_or_why_there_is_none(run, monkeypatch):
    for device in (Device("wgpu", array_bytes=64), Device("triton", is_software=True)):
        monkeypatch.setitem(devices.opened, device.name, devices.Queue(device.name, device))
    wgpu, triton = run("devices", "--json")
    assert (wgpu["adapter"]["limits"], triton["adapter"]) == ({"array_bytes": 64}, None)
    assert "TEGULA_ALLOW_SOFTWARE" in triton["error"] and "Fake" in run("devices")


def test_the_dispatcher_s_commands_take_a_device(run, monkeypatch):
    monkeypatch.setitem(devices.opened, "wgpu", devices.Queue("wgpu", fake := Device()))
    assert run("explain", *GATED, "--device", "wgpu", "--json")["platform"]["model"] == "Fake"
    assert run("kernels", "gated", "--device", "wgpu", "--json")[1]["platform"]["device"] == "wgpu"
    assert run("verify", "gated", "--limit", 1, "--device", "wgpu", "--json")[0]["passed"] and fake.batches
    assert "unknown device 'tpu'" in run("kernels", "--device", "tpu", status="error")
