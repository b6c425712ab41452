import re
import runpy
from pathlib import Path

import pytest

import tegula.torch

PAGE = (Path(__file__).parents[2] / "docs" / "torch.md").read_text()


@pytest.mark.filterwarnings("ignore:a packed weight is replaced")
def test_the_examples_run(tmp_path, monkeypatch, need):
    need.module("peft")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len(blocks) >= 4
    (script := tmp_path / "examples.py").write_text("\n".join(blocks))
    runpy.run_path(str(script))


def test_every_public_name_is_described():
    assert [name for name in tegula.torch.__all__ if name not in PAGE] == []
