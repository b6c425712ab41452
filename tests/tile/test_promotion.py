import pytest
from tile.sources import function_from

import tegula.tile as ct

NAMES = "bool_ uint8 uint32 int8 int32 int64 float16 bfloat16 float32 float64 tfloat32 float8_e5m2"
# The dtype of ct.where(flag, row, column), as a place in NAMES; a dot is an error.
TABLE = """
    0 1 2 3 4 5 6 7 8 9 . .
    1 1 2 . . . 6 7 8 9 . .
    2 2 2 . . . 6 7 8 9 . .
    3 . . 3 4 5 6 7 8 9 . .
    4 . . 4 4 5 6 7 8 9 . .
    5 . . 5 5 5 6 7 8 9 . .
    6 6 6 6 6 6 6 . 8 9 . .
    7 7 7 7 7 7 . 7 8 9 . .
    8 8 8 8 8 8 8 8 8 9 . .
    9 9 9 9 9 9 9 9 9 9 . .
    . . . . . . . . . . a .
    . . . . . . . . . . . b
"""
DTYPES = [getattr(ct, name) for name in NAMES.split()]


def dtype_of(expression, **dtypes):
    seen = []
    tiles = "".join(f"{name} = ct.ones(2, ct.{dtype})\n" for name, dtype in dtypes.items())
    ct.kernel(function_from("", f"{tiles}seen.append(({expression}).dtype)", seen=seen)).specialize()
    return seen[0]


@pytest.mark.parametrize("row", range(len(DTYPES)), ids=NAMES.split())
def test_two_tiles_promote_by_the_table(row):
    for other, entry in zip(DTYPES, TABLE.strip().splitlines()[row].split(), strict=True):
        if entry == ".":
            with pytest.raises(ct.TileTypeError, match="no common type"):
                dtype_of("ct.where(True, x, y)", x=DTYPES[row], y=other)
        else:
            assert dtype_of("ct.where(True, x, y)", x=DTYPES[row], y=other) is DTYPES[int(entry, 16)]


@pytest.mark.parametrize(
    ("expression", "operand", "result"),
    [
        ("x + 1", "uint8", "uint8"),
        ("x + (2**40 - 2**40)", "int8", "int8"),
        ("x * 0.5", "bfloat16", "bfloat16"),
        ("x * 0.5", "int64", "float32"),
        ("x + 1", "bool_", "int32"),
        ("x & True", "bool_", "bool_"),
        ("x / x", "int8", "float32"),
        ("x // 2", "float16", "float16"),
        ("x < 1", "float64", "bool_"),
        ("x + ct.int64(1)", "int8", "int64"),
        ("x + ct.bid(0)", "int8", "int32"),
        ("ct.exp(x)", "int32", "float32"),
        ("ct.sum(x)", "float16", "float16"),
        ("ct.argmax(x)", "float16", "int32"),
        ("ct.where(x, 1, 2**40)", "bool_", "int64"),
    ],
)
def test_numbers_adopt_a_tiles_dtype_unless_they_are_of_a_higher_kind(expression, operand, result):
    assert dtype_of(expression, x=operand) is getattr(ct, result)


def test_a_dtype_equals_its_numpy_and_torch_names(need):
    np, torch = need.module("numpy"), need.module("torch")
    names = (np.float32, np.dtype("float32"), torch.float32, np.float64, torch.bfloat16, ct.tfloat32, None)
    assert [ct.float32 == name for name in names] == [True] * 3 + [False] * 4
    assert ct.tfloat32 != np.float32
