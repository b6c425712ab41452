"""The draw of cases that a run without --full makes, tried on a copy of conftest.py."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

MATRIX = """
import pytest

@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", range(99))
def test_it(case):
    pass
"""


def test_the_draw_follows_the_commit_and_its_printed_seed_repeats_it(tmp_path, need):
    for name, text in (("tests/test_it.py", MATRIX), ("src/code.py", ""), ("pytest.ini", "")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path / "tests")

    def run(*words):
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    def draw(*words):
        printed = run(sys.executable, "-m", "pytest", "-q", "-rp", *words)
        cases = set(re.findall(r"PASSED .*\[(\d+)\]", printed))
        assert len(cases) == 5
        return re.search(r"--seed (\w+)", printed)[1], cases

    without_git = draw()
    git = (need.program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run(*git, "init")
    run(*git, "commit", "--allow-empty", "--no-gpg-sign", "--message", "One")
    seed, cases = draw()
    assert run(*git, "rev-parse", "HEAD").startswith(seed)
    assert cases != without_git[1]
    assert draw("--seed", without_git[0], "-n", "2") == without_git
