"""Which override applies. From weakest: the file, an argument, the process, a block, the environment."""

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
_FIELDS = ("kernel", "solution", "objective")


class Override(NamedTuple):
    target: str
    choice: str
    source: str
    objective: str | None = None
    """Ranks the kernels of the solution that `choice` names."""
    is_solution: bool = False
    """Whether `choice` means a solution, even if a kernel has that name."""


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
    found: dict[str, dict[str, tuple[str, str]]] = {}
    for keys, choice, where in _entries(root, path):
        if keys == ["version"]:
            if choice != str(FORMAT_VERSION):
                raise SettingError(f"{where}: this release reads version {FORMAT_VERSION}, not {choice}")
            continue
        keys = keys[1:] if keys[0] == "overrides" and keys[1:] else keys
        is_regime = len(keys) == 2 and keys[1] in registry.definition_of(keys[0], where).regimes
        field = keys.pop() if keys[1:] and keys[-1] in _FIELDS and not is_regime else ""
        _check(target := ".".join(keys), field, choice, where)
        fields = found.setdefault(target, {})
        for other, (value, place) in fields.items():
            if {other, field} != {"solution", "objective"} and (other, value) != (field, choice):
                raise SettingError(f"{where}: {target} is already set to {value} at {place}")
        fields[field] = choice, where
    return [
        Override(target, *fields["solution"], fields.get("objective", (None,))[0], is_solution=True)
        if "solution" in fields
        else Override(target, *next(iter(fields.values())))
        for target, fields in found.items()
    ]


def _check(target: str, field: str, choice: str, where: str) -> None:
    policies.check_override(target, "default" if field else choice, where)
    kernels = registry.definition_of(target.partition(".")[0]).kernels
    known = kernels, {kernel.solution for kernel in kernels.values()}, policies.OBJECTIVES
    if field:
        require_known(f"{field} for {target}", choice, known[_FIELDS.index(field)], where)


def _entries(node: Any, path: Path, outer: tuple[str, ...] = ()) -> Iterator[tuple[list[str], str, str]]:
    """Each value, with the keys that it is indented under: `overrides`, an op, a regime and a field."""
    if node is None or (node.id == "scalar" and not node.value):
        return
    if node.id != "mapping":
        raise SettingError(
            f"{path}, line {node.start_mark.line + 1}: expected lines such as `linear: reference`"
        )
    for key, value in node.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        keys = (*outer, *key.value.strip().lower().split(".")) if key.id == "scalar" else ()
        if keys and value.id == "scalar" and value.value:
            yield list(keys), value.value.strip().lower(), where
        elif keys == ("overrides",) or (value.id == "mapping" and 0 < len(keys) < 4):
            yield from _entries(value, path, keys)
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
    blocks = [Override(*pair, "dispatch.override") for pair in policies.whole_scope().overrides]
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
