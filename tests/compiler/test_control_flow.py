"""Python itself is the oracle: the same function runs on the host and inlined in a kernel."""

import random

import numpy as np
import pytest
from tile.sources import function_from, kernel_from, run

import tegula.tile as ct

INPUTS = [(a, b) for a in range(-2, 6) for b in (-3, 0, 1, 2, 7)]


def assert_runs_as_in_python(body):
    function = function_from("a, b", body)

    @ct.kernel
    def apply(inputs, results):
        a, b = ct.gather(inputs, (ct.bid(0), 0)), ct.gather(inputs, (ct.bid(0), 1))
        ct.scatter(results, ct.bid(0), function(a, b))

    results = np.zeros(len(INPUTS), np.float64)
    run(apply, np.array(INPUTS, np.int32), results, grid=(len(INPUTS),))
    assert results.tolist() == [function(*pair) for pair in INPUTS], body


PROGRAMS = {
    "elif": "if a > 3:\n  c = 1\nelif b:\n  c = a\nelse:\n  c = b - 1\nreturn c",
    "early return": "if a < 0:\n  return b\nif b == 0:\n  return 7\nc = a // b\nreturn c",
    "short circuit guards a division": "return 1 if b != 0 and a // b > 0 or a == 5 else 0",
    "conditions of mixed types": "return 1 if (a and b > 0) or (not b and a) else 0",
    "chained comparison": "return 1 if 0 <= a < b <= 7 else 2",
    "membership": "return (a in (1, b)) + 2 * (b not in (0, a))",
    "tuple equality": "return ((a, 1) == (2, b)) + 2 * ((a, b) != (1, 1))",
    "descending range": "c = 0\nfor i in range(a, b, -2):\n  c += i\nreturn c",
    "run-time step": "c = 0\nfor i in range(b, a, b * b - 2):\n  c = c * 2 + i\nreturn c",
    "counter after its loop": "i = 50\nfor i in range(a):\n  pass\nreturn i",
    "counter after a break": "i = 50\nfor i in range(9):\n  if i > a:\n    break\nreturn i",
    "assigned counter": "c = 0\nfor i in range(a):\n  i += b\n  c += i\nreturn c",
    "swap": "for _ in range(a):\n  a, b = b, a + b\nreturn a * 100 + b",
    "tuple": "t = (0, (1, b))\nfor i in range(a):\n  t = (t[1][0], (t[1][1], i))\nreturn t[0] + t[1][1]",
    "integer start of a float sum": "c = 0\nfor i in range(a):\n  c += i / 2\nreturn c",
    "unchanged constant": "n = 2\nfor _ in range(a):\n  n = 2\nreturn (5, 6, b)[n]",
    "endless loop with a return": "while True:\n  if a > 8:\n    return a + b\n  a += 3",
    "return from two loops": (
        "for i in range(a):\n  for j in range(b):\n    if i * j == 2:\n      return i * 10 + j\nreturn -1"
    ),
    "walrus": "c = 0\nwhile (a := a - 1) > 0:\n  c += a\nreturn c + a",
    "unrolled break": "for n in (1, 2, 4):\n  if n > a:\n    break\n  b += n\nreturn b * 10 + n",
    "unrolled return": "for n in (1, 2, 4):\n  if n == a:\n    return b\nreturn 9",
    "unrolled continue": "for n in (1, 2, 4):\n  if n == a:\n    continue\n  b += n\nreturn b",
    "closure sees a later value": "f = lambda k=2: a * k\na += b\nreturn f() + f(k=3)",
    "closure in a loop": "def f(x):\n  return x + b if x else 1\nfor i in range(a):\n  b = f(i)\nreturn b",
    "nested closures": "def adder(n):\n  return lambda m: n + m\nreturn adder(a)(b) * adder(2)(3)",
    "stars": "f = lambda *r, **k: sum(r) * k['m']\nc, *rest = a, b, 3\nreturn f(*rest, **{'m': c})",
    "comprehension": "return sum([a * i + j for i in range(3) for j in (b, 1) if i != 1])",
    "iteration helpers": "return sum(i * n for i, n in enumerate(reversed(range(3)))) + max(a, b, 1)",
    "dictionary from a branch": "d = {'x': a} if b else {'x': 3}\nreturn d['x']",
    "to integers": "return math.ceil(a / 2) * 100 + math.floor(b / 2) * 10 + int(b / 2) + int(a > 0)",
    "floor division of constants": "return -1 // 2 * 10 + -7 % 3",
    "floor division at run time": "return a // (b * b - 2) * 100 + (a - 5) % (b * b - 2)",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_python_gives(name, backend):
    assert_runs_as_in_python(PROGRAMS[name])


def random_program(seed):
    choose = random.Random(seed)

    def number():
        left, right = choose.choice("abc"), choose.choice("abc123")
        return choose.choice([left, right, f"({left} {choose.choice('+-*^')} {right}) % 11 - 3"])

    def condition():
        test = f"{number()} {choose.choice(['<', '==', '>=', '!='])} {number()}"
        return choose.choice([test, test, f"{test} and {number()}", f"not {number()} or {test}"])

    def block(depth, in_loop):
        lines = [line for _ in range(choose.randint(1, 3)) for line in statement(depth, in_loop)]
        if depth and choose.random() < 0.35:
            lines.append(choose.choice([f"return {number()}", *["break", "continue"] * (2 * in_loop)]))
        return ["  " * bool(depth) + line for line in lines]

    def statement(depth, in_loop):
        kind = choose.choice(
            ["set", "set", "if", "if", "else", "for", "while", "unroll"][: 8 if depth < 3 else 1]
        )
        target, fuel = choose.choice("abc"), f"fuel{depth}"
        if kind == "set":
            return [f"{target} = {number()}"]
        if kind in ("if", "else"):
            otherwise = ["else:", *block(depth + 1, in_loop)] if kind == "else" else []
            return [f"if {condition()}:", *block(depth + 1, in_loop), *otherwise]
        head = {
            "for": [
                f"for {choose.choice('abi')} in range({number()}, {number()}, {choose.choice([1, 2, -1])}):"
            ],
            "while": [f"{fuel} = 3", f"while {fuel} and ({condition()}):", f"  {fuel} -= 1"],
            "unroll": [f"for {target} in (1, 4):"],
        }
        return [*head[kind], *block(depth + 1, True)]

    return "\n".join(["c = 1", *block(0, False), *block(0, False), "return a * 400 + b * 20 + c"])


@pytest.mark.sampled(60)
@pytest.mark.parametrize("seed", range(300))
def test_random_branches_and_loops_give_what_python_gives(seed, backend):
    assert_runs_as_in_python(random_program(seed))


@pytest.mark.parametrize("bounds", [(0, 9_000_001, 1), (40_000_000, -7, -3)])
def test_a_loop_that_is_long_enough_to_poll_runs_each_iteration_once(bounds):
    body = "total = ct.int64(0)\nfor i in range(a, b, c):\n  total += i\nct.store(out, 0, total)"
    run(kernel_from("out, a, b, c", body), out := np.zeros(1, np.int64), *bounds)
    assert out[0] == sum(range(*bounds))
