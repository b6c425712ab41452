"""Which override applies. From weakest: the file, a call's argument, a `with` block, the environment."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from tegula.dispatch import policies, registry
from tegula.dispatch.calls import Call, require_known
from tegula.errors import SettingError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 16
PREFIX = "TEGULA_OVERRIDE_"


class Override(NamedTuple):
    target: str
    choice: str
    source: str


_loaded: list[Override] | None = None
_default_files: dict[Path, list[Override]] = {}


def load_overrides(path: str | os.PathLike[str]) -> None:
    """Uses this file from now on, in place of any other. If it has an error, nothing changes."""
    global _loaded
    _loaded = _read(Path(path))
    registry.invalidate()


def clear_overrides() -> None:
    """Uses no file from now on."""
    global _loaded
    _loaded = []
    registry.invalidate()


def _from_file() -> list[Override]:
    if _loaded is not None:
        return _loaded
    named = os.environ.get("TEGULA_OVERRIDES_FILE")
    path = (
        Path(os.path.expanduser(named))
        if named
        else platformdirs.user_config_path("tegula") / "overrides.yaml"
    )
    if path not in _default_files:
        _default_files[path] = _read(path) if named or os.path.exists(path) else []
    return _default_files[path]


def _read(path: Path) -> list[Override]:
    import yaml  # Most programs have no file, and should not pay for this import.

    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise SettingError(f"{path} is larger than {MAX_FILE_BYTES} bytes")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise SettingError(f"cannot read the overrides in {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise SettingError(
            f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {error.problem}"
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    found: dict[str, Override] = {}
    for target, choice, where in _entries(root, path):
        if target == "version":
            if choice != str(FORMAT_VERSION):
                raise SettingError(f"{where}: this release reads version {FORMAT_VERSION}, not {choice}")
            continue
        policies.check_override(target, choice, where)
        if target in found and found[target].choice != choice:
            raise SettingError(
                f"{where}: {target} is already set to {found[target].choice} at {found[target].source}"
            )
        found[target] = Override(target, choice, where)
    return list(found.values())


def _entries(node: Any, path: Path, op: str = "") -> Iterator[tuple[str, str, str]]:
    """Reads `op: choice` and `op.regime: choice`, and regimes indented under an op."""
    if node is None or (node.id == "scalar" and not node.value):
        return
    if node.id != "mapping":
        raise SettingError(
            f"{path}, line {node.start_mark.line + 1}: expected lines such as `linear: reference`"
        )
    for key, value in node.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if key.id == "scalar" and value.id == "scalar" and value.value:
            yield op + key.value.strip().lower(), value.value.strip().lower(), where
        elif key.id == "scalar" and value.id == "mapping" and not op:
            yield from _entries(value, path, f"{key.value.strip().lower()}.")
        else:
            raise SettingError(f"{where}: expected one name of a kernel, a solution or an objective")


def _from_environment(op: str) -> Iterator[Override]:
    """A variable holds one choice, or `regime=choice` items with commas between them."""
    for variable in [name for name in os.environ if name.startswith(PREFIX)]:
        name = variable.removeprefix(PREFIX).lower()
        if name not in registry.definitions:
            require_known("op", name, registry.all_definitions(), variable)
        for item in os.environ[variable].lower().replace(",", " ").split() if name == op else ():
            regime, _, choice = item.rpartition("=")
            policies.check_override(target := f"{op}.{regime}" if regime else op, choice, variable)
            yield Override(target, choice, variable)


def applicable(call: Call, argument: str | None) -> Override | None:
    if argument is not None:
        policies.check_override(call.op, argument, "kernel=")
    blocks = [Override(*pair, "dispatch.override") for pair in policies.scope.get().overrides]
    levels: list[Iterable[Override]] = [
        list(_from_environment(call.op)),
        *([block] for block in reversed(blocks)),
        [Override(call.op, argument, "kernel=")] if argument is not None else [],
        _from_file(),
    ]
    for level in levels:
        by_target = {each.target: each for each in level}
        if found := by_target.get(f"{call.op}.{call.regime}") or by_target.get(call.op):
            return found
    return None
