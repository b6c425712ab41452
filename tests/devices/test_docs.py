import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_examples_run(need, tmp_path):
    need.device("wgpu")
    script = tmp_path / "examples.py"
    script.write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/gpu.md").read_text(), re.DOTALL))
    )
    settings = os.environ | {"TEGULA_ALLOW_SOFTWARE": "1"}
    result = subprocess.run([sys.executable, script], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "@compute" in result.stdout and "on wgpu" in result.stdout
