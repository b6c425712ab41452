import pytest
from dispatch.toys import X, seconds

from tegula import Spec, TegulaError, dispatch, ops
from tegula.dispatch import Cost, Platform, Roofline, costs, platforms
from tegula.quant import PackedSpec
from tegula.runtime import compilation


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2 * M * N + 1", 25),
        ("-M + N / 8", -2.5),
        ("7 // M % N", 2),
        ("M ** 2", 9),
        (" max(M, N, 2) - min(M, N) ", 1),
        ("ceil(M / 2) + floor(M / 2) + log2(N) + sqrt(N)", 7),
    ],
)
def test_an_expression_is_arithmetic_over_symbols(text, value, monkeypatch):
    monkeypatch.setattr(costs, "eval", None, raising=False)
    assert costs.parse(text)({"M": 3, "N": 4}) == value


@pytest.mark.parametrize(
    "text",
    [
        "print(1)",
        "M.real",
        "M[0]",
        "'a'",
        "M if N else 1",
        "lambda: 1",
        "M < N",
        "max(M, key=N)",
        "min(M)",
        "sqrt(M, N)",
        "M +",
        "",
        "1+" * 300 + "1",
    ],
)
def test_anything_but_arithmetic_is_refused_when_it_is_read(text):
    with pytest.raises(TegulaError, match="cost"):
        costs.parse(text)


def test_an_unknown_symbol_names_the_nearest(toy):
    toy.add("k", cost={"flops": "x_nbyte", "bytes": 0})
    with pytest.raises(dispatch.UnknownNameError, match="did you mean 'x_nbytes'"):
        toy.explain()


def test_a_cost_needs_flops_and_bytes(toy):
    with pytest.raises(TegulaError, match="both"):
        toy.add("k", cost={"flops": "M"})


@pytest.mark.parametrize(
    ("x", "itemsize"), [(Spec((64, 256), "bfloat16"), 2), (PackedSpec((64, 256), "q4_0"), 18 / 32)]
)
def test_bytes_are_counted_with_true_element_sizes(toy, x, itemsize):
    cost = {"flops": "M * N", "bytes": "M * N * x_itemsize", "overhead": "1e-6", "efficiency": 0.5}
    toy.add("k", cost=cost, dtypes={"x": ["bfloat16", "packed"]})
    assert toy.candidate("k", x).cost == Cost(64 * 256, 64 * 256 * itemsize, 1e-6, 0.5)


def test_a_time_comes_from_the_cost_and_the_roofline():
    roofline = Roofline(100e9, 10e9)
    assert Cost(1e9, 0, 0.001, 0.5).seconds(roofline) == pytest.approx(0.021)
    assert Cost(0, 1e9, 0, 2.0).seconds(roofline) == pytest.approx(0.1)


@pytest.mark.parametrize(
    "unknown",
    [
        None,
        lambda call: None,
        {"flops": "1 / (M - 3)", "bytes": 0},
        {"flops": "9 ** 9 ** 9", "bytes": 0},
        Cost(float("nan"), 0),
        Cost(-1, 0),
        Cost(1, 1, efficiency=0),
    ],
)
@pytest.mark.parametrize("objective", ["default", "latency", "throughput"])
def test_an_unknown_cost_loses_to_any_known_one(toy, unknown, objective):
    toy.add("a_unknown", cost=unknown, priority=9).add("b_an_hour", cost=seconds(3600))
    with dispatch.policy(objective=objective):
        assert toy.order() == ["b_an_hour", "a_unknown", "reference"]
        assert toy.runs() == "b_an_hour"
        assert toy.candidate("a_unknown").predicted_seconds is None


def test_a_cost_may_depend_on_the_platform(toy):
    toy.add("k", cost=lambda call, platform: seconds(platform.threads))
    assert toy.candidate("k", platform=Platform(threads=7)).predicted_seconds == 7


def test_the_roofline_decides_between_flops_and_bytes(toy):
    toy.add("computes", cost=Cost(1e6, 0)).add("moves", cost=Cost(0, 1e6))
    assert toy.explain(platform=Platform(roofline=Roofline(1e12, 1e9))).selected == "computes"
    assert toy.explain(platform=Platform(roofline=Roofline(1e9, 1e12))).selected == "moves"


def test_a_call_measures_the_machine_only_if_that_could_change_the_choice(toy, monkeypatch):
    measured = []
    monkeypatch.setattr(
        platforms, "measure_roofline", lambda: measured.append(1) or Roofline(1e9, 1e15, True)
    )
    toy.add("quick", cost=Cost(1e6, 10, efficiency=0.9)).add("slow", cost=Cost(1e6, 10, efficiency=0.4))
    assert (toy.runs(), measured) == ("quick", [])
    toy.add("moves", cost=Cost(0, 1e9))
    assert (toy.runs(), measured) == ("moves", [1])


def test_the_roofline_is_measured_once_for_all_processes_and_compiles_nothing(own_cache, python):
    with compilation.forbid_compiles():
        roofline = dispatch.explain(ops.linear, X, X).platform.roofline
    assert roofline.measured
    asking = "from tegula.dispatch import platforms as p; print(p.roofline_of(p.this_platform()))"
    assert python(asking).strip() == str(roofline)


@pytest.mark.parametrize(
    "content", ["", "[]", '{"schema_version": 1, "flops_per_second": 0, "bytes_per_second": 1}']
)
def test_a_damaged_roofline_is_measured_again(toy, content):
    path = platforms._roofline_file()
    path.parent.mkdir(parents=True)
    path.write_text(content)
    assert toy.explain().platform.roofline == toy.ROOFLINE
