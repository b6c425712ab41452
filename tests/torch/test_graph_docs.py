import re
import runpy
from pathlib import Path


def test_the_examples_run(tmp_path, monkeypatch, fresh_compiler):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "graphs.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(blocks) == 4
    (script := tmp_path / "examples.py").write_text("\n".join(blocks))
    runpy.run_path(str(script))
