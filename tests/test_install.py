"""Installs Tegula as a user would: into a fresh venv, away from the checkout, with no compiler in reach."""

import compileall
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text("utf-8")
]


class User:
    """Its PATH holds only the venv's own programs."""

    def __init__(self, home):
        self.home, self.programs = home, home / "venv" / ("Scripts" if os.name == "nt" else "bin")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"], check=True)

    def run(self, program, *words, **variables):
        environment = {
            name: text for name, text in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")
        }
        environment |= {"PATH": str(self.programs), **variables}
        command = [self.programs / program, *words]
        done = subprocess.run(
            command, cwd=self.home, env=environment, capture_output=True, encoding="utf-8", timeout=1200
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *requirements):
        """Borrowing this environment's pip saves the seconds that installing another would take."""
        self.run(
            sys.executable,
            "-m",
            "pip",
            "--python",
            self.home / "venv",
            "install",
            "--no-compile",
            *requirements,
        )
        assert Path(self.run("python", "-c", "import tegula; print(tegula.__file__)")).is_relative_to(
            self.home
        )

    def run_examples(self, page, **variables):
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
        (script := self.home / f"{page.stem}_examples.py").write_text("\n".join(blocks), "utf-8")
        return self.run("python", script, **variables)


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    user = User(tmp_path_factory.mktemp("wheel user"))
    user.run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    (wheel,) = user.home.glob("tegula-*-py3-none-any.whl")
    user.install(f"{wheel}[llm]")
    return user


@pytest.fixture(scope="module")
def lowest(tmp_path_factory):
    """Each dependency at its lowest version, and theirs, such as typer's click, at the newest."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["llm"])
    pins = [f"{x.name}=={bound.version}" for x in wanted for bound in x.specifier if bound.operator == ">="]
    (user := User(tmp_path_factory.mktemp("lowest"))).install(f"{ROOT}[llm]", *pins)
    return user


BOTH = """
import numba, numpy, tegula
print(numba.njit(lambda x: x.sum())(tegula.ops.softmax(numpy.zeros((1, 4), "float32"))))
"""


@pytest.fixture(scope="module")
def beside_numba(tmp_path_factory):
    """Each numba allows one llvmlite, and this one's is neither our lowest nor our highest."""
    (user := User(tmp_path_factory.mktemp("numba"))).install(f"{ROOT}[llm]", "numba==0.67.*")
    assert user.run("python", "-c", BOTH) == "1.0\n"
    return user


@pytest.mark.parametrize(
    "installed",
    ["from_wheel", *(pytest.param(x, marks=pytest.mark.full) for x in ("lowest", "beside_numba"))],
)
def test_an_install_runs_the_readme_and_generates_text_without_torch(installed, request, need):
    user = request.getfixturevalue(installed)
    assert "--max-tokens" in user.run("tegula", "generate", "--help")
    assert "runs tile_" in user.run_examples(ROOT / "README.md")
    assert user.run("python", "-c", "import importlib.util as u; print(u.find_spec('torch'))") == "None\n"

    tiny, torch = need.module("llm.tiny"), need.module("torch")
    model = tiny.make()
    folder, tokenizer = tiny.save(model, user.home / "model"), tiny.wrapped(tiny.byte_level())
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Why?"}], add_generation_prompt=True)[
        "input_ids"
    ]
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
    printed = user.run("tegula", "generate", folder, "Why?", "--max-tokens", "4", "--exact", PYTHONUTF8="1")
    assert printed.strip() == tokenizer.decode(answer, skip_special_tokens=True).strip()


def test_without_its_source_tegula_says_that_source_is_needed(tmp_path):
    shutil.copytree(
        ROOT / "src" / "tegula", tmp_path / "tegula", ignore=shutil.ignore_patterns("__pycache__")
    )
    compileall.compile_dir(tmp_path, legacy=True, quiet=1)
    for path in list(tmp_path.rglob("*.py")):
        path.unlink()
    code = "import numpy, tegula; tegula.ops.softmax(numpy.ones((2, 8), 'f'))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(r"(?ms)^tegula\.\S*Error: .*source is needed", done.stderr), done.stderr


@pytest.fixture(scope="module")
def from_git(tmp_path_factory, need):
    """The repository is a copy, so that work which is not committed yet is tested too."""
    user, git = User(tmp_path_factory.mktemp("git_user")), need.program("git")
    (user.programs / Path(git).name).symlink_to(git)
    shutil.copytree(
        ROOT / "src", (clone := user.home / "clone") / "src", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "."), (*author, "commit", "--message", "Copy")):
        user.run(git, "-C", clone, *words)
    torch = importlib.metadata.version("torch").partition("+")[0]
    # Older pips take no URL without a host.
    url = clone.as_uri().replace("file://", "git+file://localhost", 1)
    user.install(f"tegula[llm,torch,wgpu] @ {url}", f"torch=={torch}", "peft")
    return user


@pytest.mark.full
@pytest.mark.parametrize("installed", ["from_wheel", "from_git"])
def test_the_main_job_answers(installed, request):
    words = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "--quantize", "q4_0"
    assert "Paris" in request.getfixturevalue(installed).run(
        "tegula", "generate", *words, "--max-tokens", "20"
    )


@pytest.mark.full
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_documented_example_runs_from_a_git_url(from_git, page):
    printed = from_git.run_examples(page, TEGULA_ALLOW_SOFTWARE="1")
    shown = re.findall(r"^```text\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    assert [text for text in shown if text not in printed] == []
