import re
import subprocess
import sys
from pathlib import Path

import tegula

ROOT = Path(__file__).parents[1]


def test_the_readme_s_examples_run(tmp_path):
    script = tmp_path / "readme.py"
    script.write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    )
    assert (
        "runs tile_"
        in subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    )


def test_the_docs_link_only_to_pages_that_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\(([\w./]+\.md)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_public_name_loads_without_torch():
    code = "import sys; from tegula import *; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "False\n"
    )
    assert set(dir(tegula)) == set(tegula.__all__)
