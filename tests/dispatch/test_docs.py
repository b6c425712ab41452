import re
import runpy
from pathlib import Path

from tegula.dispatch import Code, Policy

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "dispatch.md").read_text()


def test_the_manual_s_examples_run_without_a_warning(python, own_cache):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert "refused" in python("\n".join(blocks), PYTHONWARNINGS="error::UserWarning")


def test_the_manual_names_every_code_and_setting():
    assert [name for name in (*Code, *vars(Policy())) if f"`{name}`" not in MANUAL] == []


def test_the_page_of_ops_is_current():
    page = runpy.run_path(DOCS.parent / "tools" / "ops_page.py")["page"]
    assert (DOCS / "ops.md").read_text() == page(), "run python tools/ops_page.py > docs/ops.md"
