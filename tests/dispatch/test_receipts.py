import json
import math
from pathlib import Path

import numpy as np
import pytest
from dispatch.toys import X

from tegula import Spec, TegulaError, dispatch
from tegula.dispatch import Cost, Precision, Receipt
from tegula.quant import PackedSpec

STORED = (Path(__file__).parent / "stored/receipt-v1.json").read_text()


@pytest.mark.parametrize(("x", "kernel"), [(X, None), (X, "refused"), (Spec((3,), "float32"), None)])
def test_a_receipt_loads_back_from_strict_json(toy, x, kernel):
    configs = [{"tile": (4, np.int64(8)), "dtype": np.dtype("float32")}]
    toy.add("k", cost=Cost(np.int64(5), np.float32(2)), configs=lambda call: configs).add("vague")
    toy.add("refused", dtypes={"x": "float16"})
    dispatch.register_oracle(toy.op, lambda call, kernel: math.inf if kernel.name == "k" else None)
    with dispatch.policy(max_error=math.inf):
        receipt = toy.explain(x, kernel=kernel)
    fields = json.loads(receipt.to_json(), parse_constant=pytest.fail)
    assert (fields["schema_version"], fields["executable"]) == (1, x is X and kernel is None)
    assert Receipt.from_json(receipt.to_json()) == receipt


def test_a_stored_version_1_receipt_loads_and_is_written_the_same():
    receipt = Receipt.from_json(STORED)
    assert (receipt.route, receipt.executable, receipt.policy.max_error) == ("plugin/k/rows", True, math.inf)
    assert json.loads(receipt.to_json()) == json.loads(STORED)


def test_a_receipt_reads_as_one_line_for_each_candidate():
    assert str(Receipt.from_json(STORED)).splitlines() == [
        "double(x=float32[3, 4]) on cpu arm aarch64",
        "runs k (not specialized for rows): it beats reference on band",
        "  * k: 7.0 µs; relative error <= 0, invariant; it beats reference on band",
        "  - reference: 51.9 µs; relative error <= 1e-12, error in ULPs <= 1, bit-stable; "
        "it is in a lower band",
        "  - half: refused [unsupported_dtype]: `x` is float32, but it takes float16",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STORED[:100], "not valid JSON"),
        ("[]", "schema_version 1, but has None"),
        (STORED.replace('"schema_version": 1', '"schema_version": 2'), "schema_version 1, but has 2"),
        (STORED.replace('"candidates"', '"others"'), "not a whole receipt"),
    ],
    ids=["cut", "list", "newer", "incomplete"],
)
def test_a_bad_receipt_is_an_error(text, message):
    with pytest.raises(TegulaError, match=message):
        Receipt.from_json(text)


def test_a_receipt_gives_the_code_that_best_says_why_a_call_cannot_run(toy):
    toy.add("half", dtypes={"x": "float16"}).add("rough", precision=Precision(max_relative=0.1))
    assert toy.explain().rejection_code is None
    assert toy.explain(X[0]).rejection_code == "bad_dimensions"
    assert toy.explain(kernel="half").rejection_code == "unsupported_dtype"
    with dispatch.policy(strict=True):
        fields = json.loads(toy.explain().to_json())
    assert fields.pop("rejection_code") == "insufficient_precision"
    del fields["request"]  # As an earlier release stored it.
    assert Receipt.from_json(json.dumps(fields)).rejection_code == "insufficient_precision"


@pytest.mark.parametrize("weight", [PackedSpec((64, 256), "q4_0"), PackedSpec((64, 256), "affine", bits=7)])
def test_a_stored_request_can_be_asked_on_another_machine(weight):
    x, arm = Spec((1, 256), "bfloat16"), dispatch.Platform.of_cpu("neoverse-n1")
    with dispatch.policy(max_error=1e-2):
        text = dispatch.explain("linear", x, weight, platform=dispatch.Platform.of_cpu("znver3")).to_json()
        expected = dispatch.explain("linear", x, weight, platform=arm)
    request = json.loads(text)["request"]
    own, theirs = request["arguments"]["x"], request["arguments"]["weight"]
    assert (request["op"], request["regime"]) == ("linear", expected.regime)
    assert (own["shape"], own["dtype"], theirs["format"]) == ([1, 256], "bfloat16", weight.format)
    assert dispatch.explain(Receipt.from_json(text), platform=arm) == expected
    with pytest.raises(TegulaError, match="must hold a request"):
        dispatch.explain(Receipt.from_json(STORED))
