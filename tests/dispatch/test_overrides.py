import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from dispatch.toys import ROW, X, seconds

from tegula import TegulaError, dispatch
from tegula.dispatch import NoKernelError, Precision, UnknownNameError


@pytest.fixture
def toy(toy):
    for name in ("usual", "file", "argument", "block", "variable"):
        toy.add(name, priority=name == "usual")
    return toy


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "overrides.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        dispatch.load_overrides(path)

    return load


def test_from_weakest_come_the_file_the_argument_the_block_and_the_environment(toy, load, monkeypatch):
    assert toy.runs() == "usual"
    load("double.rows: file")
    assert (toy.runs(), toy.runs(kernel="argument")) == ("file", "argument")
    with dispatch.override("double", "block"):
        assert toy.runs(kernel="argument") == "block"
        monkeypatch.setenv("TEGULA_OVERRIDE_DOUBLE", "variable")
        assert toy.runs(kernel="argument") == "variable"
        assert toy.explain().reason == "TEGULA_OVERRIDE_DOUBLE names variable"
        monkeypatch.delenv("TEGULA_OVERRIDE_DOUBLE")
        assert toy.runs(kernel="argument") == "block"
    dispatch.clear_overrides()
    assert toy.runs() == "usual"


def test_an_override_may_hold_for_one_regime(toy, monkeypatch):
    with dispatch.override("double.row", "block"):
        assert (toy.runs(ROW), toy.runs(X)) == ("block", "usual")
    monkeypatch.setenv("TEGULA_OVERRIDE_DOUBLE", "row=variable, file")
    assert (toy.runs(ROW), toy.runs(X)) == ("variable", "file")


def test_the_innermost_block_wins(toy):
    with dispatch.override("double.rows", "file"), dispatch.override(toy.op, "block"):
        assert toy.runs() == "block"


def test_a_solution_s_best_able_kernel_runs(toy):
    toy.add("unable", solution="theirs", priority=-1, dtypes={"x": "float16"})
    toy.add("worse", solution="theirs", priority=-3).add("better", solution="theirs", priority=-2)
    assert toy.runs(kernel="theirs") == "better"


def test_the_solution_numpy_is_the_reference_until_there_is_a_better_one(toy):
    with warnings.catch_warnings(action="error"), dispatch.override("double", "numpy"):
        assert toy.runs() == "reference"
        assert toy.add("blas", solution="numpy", band="portable").runs() == "blas"


def test_an_override_may_name_an_objective(toy):
    toy.add("nimble", band="portable", cost=seconds(0))
    assert (toy.runs(), toy.runs(kernel="latency")) == ("usual", "nimble")


@pytest.mark.parametrize(
    ("declarations", "reason"),
    [
        ({"dtypes": {"x": "float16"}}, "takes float16"),
        ({"precision": Precision(max_relative=0.01)}, "may reach 0.01"),
    ],
)
def test_a_forced_kernel_that_cannot_run_the_call_is_an_error_with_the_reason(toy, declarations, reason):
    toy.add("k", **declarations)
    with dispatch.override("double", "k"):
        with pytest.raises(NoKernelError, match=f"dispatch.override names k, which was refused.*{reason}"):
            toy.op(X)
        assert not toy.explain().executable


@pytest.mark.parametrize(
    ("target", "choice", "nearest"),
    [("doubel", "block", "double"), ("double.rowss", "block", "rows"), ("double", "blok", "block")],
)
def test_a_misspelled_name_gives_the_nearest_and_in_a_file_the_line(toy, load, target, choice, nearest):
    with pytest.raises(UnknownNameError, match=f"did you mean '{nearest}'"):
        dispatch.override(target, choice)
    with pytest.raises(UnknownNameError, match=f"overrides.yaml, line 3: .*did you mean '{nearest}'"):
        load(f"# Mine.\nlinear: reference\n{target}: {choice}\n")


def test_a_misspelled_argument_or_variable_gives_the_nearest(toy, monkeypatch):
    with pytest.raises(UnknownNameError, match=r"kernel=.*did you mean 'argument'"):
        toy.op(X, kernel="argumnet")
    monkeypatch.setenv("TEGULA_OVERRIDE_DOUBEL", "block")
    with pytest.raises(UnknownNameError, match=r"TEGULA_OVERRIDE_DOUBEL.*did you mean 'double'"):
        toy.op(X)


@pytest.mark.parametrize(
    "content",
    [
        "double.rows: file",
        "version: 1\ndouble:\n  rows: 'file'  # why\n",
        "---\r\nDouble : File\r\n\r\n",
        '{"double": "file"}',
        "double: block\ndouble.rows: file",
        "\ufeffdouble: file",
        "double: file".encode("utf-16"),
    ],
)
def test_a_file_may_be_written_in_any_usual_way(toy, load, content):
    load(content)
    assert toy.runs() == "file"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("double: [a, b]", "line 1: expected one name"),
        ("\n- double", "line 2: expected lines such as"),
        ("double: block\ndouble: usual", "line 2: double is already set to block"),
        ("double: 'open", "not valid YAML"),
        (b"double: \xff", "not valid YAML"),
        ("version: 2", "reads version 1, not 2"),
        ("double:", "line 1: expected one name"),
        ("double:\n\trows: file", r"line 2: not valid YAML: found character '\\t'"),
        pytest.param("#" * 70_000, "larger than", id="large"),
    ],
)
def test_a_bad_file_is_an_error_and_changes_nothing(toy, load, content, message):
    load("double: file")
    with pytest.raises(TegulaError, match=message):
        load(content)
    assert toy.runs() == "file"


def test_an_empty_file_overrides_nothing(toy, load):
    load("double: file")
    load("# Nothing.\n")
    assert toy.runs() == "usual"


def test_the_file_is_found_in_the_config_folder_or_by_a_variable(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_config_path", lambda name: tmp_path / name)
    (tmp_path / "tegula").mkdir()
    (tmp_path / "tegula/overrides.yaml").write_text("double: file")
    assert toy.explain().selected == "file"
    monkeypatch.setenv("TEGULA_OVERRIDES_FILE", str(tmp_path / "other.yaml"))
    with pytest.raises(TegulaError, match=r"cannot read the overrides in .*other\.yaml"):
        toy.explain()
    (tmp_path / "other.yaml").write_text("double: block")
    assert toy.explain().selected == "block"


def test_a_stored_version_1_file_loads(toy):
    dispatch.load_overrides(Path(__file__).parent / "stored/overrides-v1.yaml")
    assert (toy.runs(ROW), toy.runs(X)) == ("reference", "file")


def test_an_override_for_the_process_reaches_every_thread_beneath_any_block(toy):
    assert toy.runs() == "usual"
    try:
        dispatch.set_override("double.row", "variable")
        dispatch.set_override(toy.op, "file")
        with ThreadPoolExecutor(1) as pool:
            assert [pool.submit(toy.runs, x).result() for x in (X, ROW)] == ["file", "variable"]
        with dispatch.override("double", "block"):
            assert toy.runs(ROW) == "block"
    finally:
        dispatch.set_override("double.row", None)
        dispatch.set_override("double", None)
    assert toy.runs() == toy.runs(ROW) == "usual"


@pytest.mark.parametrize(
    ("content", "winner"),
    [
        ("double: {solution: theirs}", "steady"),
        ("double: {kernel: theirs}", "theirs"),
        ("double: {objective: latency}", "fastest"),
        ("double: {solution: theirs, objective: latency}", "nimble"),
        ("version: 1\noverrides:\n  double.rows:\n    Objective: latency\n    solution: theirs", "nimble"),
        ("overrides:\n  double:\n    rows: {solution: theirs, objective: latency}\n    row: file", "nimble"),
        ("overrides:\n  double: file", "file"),
        ("overrides:\n", "usual"),
    ],
)
def test_a_file_may_give_a_solution_and_an_objective_together(toy, load, content, winner):
    toy.add("theirs", band="portable").add("fastest", band="portable", cost=seconds(0))
    toy.add("steady", solution="theirs").add("nimble", solution="theirs", band="portable", cost=seconds(1e-9))
    load(content)
    assert toy.runs() == winner


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("double:\n  kernel: file\n  solution: plugin", "line 3: double is already set to file"),
        ("double:\n  objective: file", "line 2: unknown objective for double 'file'"),
        ("double:\n  solution: plugn", "did you mean 'plugin'"),
        ("double:\n  rows:\n    solutoin: plugin", "line 3: unknown regime of double 'rows.solutoin'"),
        ("double: &loop\n  rows: *loop", "expected one name"),
    ],
)
def test_a_bad_entry_of_several_fields_is_an_error(toy, load, content, message):
    with pytest.raises(TegulaError, match=message):
        load(content)
