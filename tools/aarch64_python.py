"""Unpacks Debian's arm64 Python, with aarch64 wheels of Tegula's dependencies, for qemu-aarch64 to run.

    python tools/aarch64_python.py

It needs apt but not root, installs nothing on this machine, and prints the folder that it made.
"""

import compileall
import hashlib
import importlib.metadata
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import platformdirs
from packaging.requirements import Requirement

PACKAGES = ("python3-minimal", "libpython3-stdlib", "libstdc++6")
# The newest glibc that a wheel may ask for is Debian 12's.
PLATFORMS = ("manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37)))


def wheels() -> list[str]:
    """The versions that are installed here, so that only the CPU differs."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    names = [Requirement(line).name for line in project["dependencies"]]
    return [f"{name}=={importlib.metadata.version(name)}" for name in names]


def folder() -> Path:
    digest = hashlib.sha256(json.dumps([PACKAGES, wheels()]).encode()).hexdigest()[:12]
    return platformdirs.user_cache_path("tegula-tests") / f"aarch64-{digest}"


def unpack_debian(root: Path, state: Path) -> None:
    """With lists and a status file of its own, apt acts as on an empty arm64 machine."""
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures::": "arm64",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *PACKAGES)
    for package in (state / "archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, root)
    # Debian 13 leaves this link to a package that Python does not depend on.
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")


def unpack_wheels(root: Path, target: Path, requirements: list[str]) -> None:
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--no-compile"),
        *("--python-version", version, "--target", target),
        *(f"--platform={platform}" for platform in PLATFORMS),
        *requirements,
    )


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def main() -> None:
    if not (final := folder()).exists():
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=final.parent) as scratch:
            (root := Path(scratch) / "root").mkdir()
            unpack_debian(root, Path(scratch) / "apt")
            unpack_wheels(root, root / "usr/lib/python3/dist-packages", wheels())
            # Emulated, Python would take many seconds over this.
            compileall.compile_dir(root / "usr/lib", rx=re.compile("/tests?/"), quiet=2)
            root.rename(final)
    print(final)


if __name__ == "__main__":
    main()
