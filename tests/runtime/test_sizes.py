import operator
import pickle
import random

import pytest

from tegula.runtime import sizes

X, Y = sizes.variable("x"), sizes.variable("y")


def test_equal_expressions_have_one_form():
    assert (X + 1) * (X - 1) == X * X - 1
    assert 12 * X * Y // (4 * Y) == 3 * X
    assert (X // 2 + 1) // 3 == (X + 2) // 6
    assert X - X == 0 and 6 * X % 3 == 0 and sizes.minimum(X + 1, X) == X
    assert pickle.loads(pickle.dumps(X // Y)) == X // Y
    assert sizes.variables(sizes.maximum(X, 3) // Y) == {"x", "y"}


def test_deeply_nested_sizes_stay_cheap():
    size, value = X, 1000
    for _ in range(14):
        size, value = sizes.minimum(size * Y // (Y + 1), 999), min(value * 50 // 51, 999)
    assert sizes.evaluate(size, {"x": 1000, "y": 50}) == value


def test_a_size_has_no_truth_value():
    with pytest.raises(TypeError, match=r"2\*x \+ 1"):
        bool(2 * X + 1)


def test_random_expressions_evaluate_as_integers_do():
    draw = random.Random(0)
    pairs = [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
    pairs += [(sizes.minimum, min), (sizes.maximum, max)]
    for _ in range(300):
        values = {"x": draw.randint(1, 30), "y": draw.randint(1, 30)}
        pool = [(X, values["x"]), (Y, values["y"]), *((n, n) for n in draw.sample(range(-4, 9), 3))]
        for _ in range(7):
            (symbolic, plain), (a, i), (b, j) = draw.choice(pairs), draw.choice(pool), draw.choice(pool)
            if j:
                pool.append((symbolic(a, b), plain(i, j)))
        assert [sizes.evaluate(size, values) for size, _ in pool] == [value for _, value in pool]
