import inspect
import re
from pathlib import Path

from tile.sources import execute

import tegula.tile as ct

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def test_the_tutorial_runs_and_prints_what_it_shows(backend, capsys):
    names = {"__name__": "tutorial"}
    for block in blocks("tutorial.md", "python"):
        execute(block, names)
    assert "causal_attention" in names
    assert capsys.readouterr().out == "".join(blocks("tutorial.md", "text"))


def test_the_reference_names_every_function_dtype_and_error():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", (DOCS / "language.md").read_text()))))
    for name in ct.__all__:
        item = getattr(ct, name)
        is_error = inspect.isclass(item) and issubclass(item, Exception)
        if inspect.isfunction(item) or isinstance(item, ct.DType) or is_error:
            assert name in words
