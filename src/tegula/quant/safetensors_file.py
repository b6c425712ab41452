"""Finds the tensors of safetensors files.

The library reads and checks the headers, but not the values: its mapped slices keep the whole file in the
process, its unmapped ones read a whole tensor for each slice, and it gives NumPy no 8-bit floats.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from tegula.errors import CheckpointError
from tegula.quant.files import LocalFile, are_sizes, faulty, read_json, siblings
from tegula.quant.formats.base import dtype_named
from tegula.quant.stored import Stored

WHOLE = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class Contents(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def read_file(path: Path) -> Contents:
    import safetensors  # Every op imports this package, and most read no file.

    file, tensors, offset = LocalFile(path), {}, 0
    try:
        with safetensors.safe_open(path, "np", backend="pread") as header:
            entries = {name: header.get_slice(name) for name in header.offset_keys()}
            metadata = header.metadata() or {}
            described = {name: (entry.get_dtype(), entry.get_shape()) for name, entry in entries.items()}
    except (safetensors.SafetensorError, OSError) as error:
        problem = " ".join(str(error).split())
        raise CheckpointError(f"{path} is damaged, or neither safetensors nor GGUF: {problem:.300}") from None
    for name, (dtype, shape) in described.items():
        if dtype not in _DTYPES or not are_sizes(shape):
            raise CheckpointError(f"{path}: tensor {name!r} has the unsupported dtype {dtype!r} or shape")
        tensors[name] = Stored(file, name, offset, tuple(shape), dtype_named(_DTYPES[dtype]))
        offset += tensors[name].nbytes
    # The library has made sure that the tensors follow one another to the end of the file.
    for tensor in tensors.values():
        tensor.offset += file.size - offset
    return Contents(dict(sorted(tensors.items())), metadata)


def read_folder(folder: Path, config: dict[str, Any]) -> Contents:
    shards, homes = choose_shards(folder, config, [file.name for file in folder.glob("*.safetensors")])
    if not shards:
        pickled = [
            file for suffix in ("bin", "pt", "pth", "ckpt") for file in sorted(folder.glob(f"*.{suffix}"))
        ]
        hint = f"; {pickled[0].name} is a pickle, which could run code, so convert it" if pickled else ""
        raise CheckpointError(f"{folder} has no .safetensors or .gguf file{hint}")
    if not homes:
        siblings(folder / shards[0])  # Names a missing one.
    tensors, metadata = dict[str, Stored](), dict[str, str]()
    for shard in shards:
        if homes and not (folder / shard).exists():
            example = next(name for name, home in homes.items() if home == shard)
            raise CheckpointError(f"the shard {folder / shard} is missing; it holds tensor {example!r}")
        contents = read_file(folder / shard)
        metadata |= contents.metadata
        for name, tensor in contents.tensors.items():
            if name in tensors and name not in homes:
                raise faulty(tensor, f"it is also in {tensors[name].path.name}")
            if homes.get(name, shard) == shard:
                tensors[name] = tensor
    if lost := next((name for name in homes if name not in tensors), None):
        raise CheckpointError(f"{folder / homes[lost]} lacks tensor {lost!r}, which {INDEX} puts there")
    return Contents(tensors, metadata)


def choose_shards(
    folder: Path, config: dict[str, Any], files: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """Which of a folder's files hold the model, and the file in which an index puts each tensor.

    As in transformers, a file that the config names comes first, and a whole file comes before an index.
    """
    index = folder / INDEX
    if (named := config.get("transformers_weights")) is not None:
        if not (isinstance(named, str) and _is_inside(named)):
            raise CheckpointError(f"{folder}: transformers_weights names {named!r:.100}, outside the folder")
        if not named.endswith(".json"):
            return [named], {}
        index, files = folder / named, ()
    homes = _read_index(index) if named or index.exists() else {}
    if WHOLE in files and WHOLE not in homes.values():
        return [WHOLE], {}
    others = sorted(name for name in files if not name.startswith(".") and name != ADAPTER)
    shards = [name for name in others if name.startswith("model")]
    # An index that names none of the shards is left from another copy.
    if homes and not (shards and set(shards).isdisjoint(homes.values())):
        return sorted(set(homes.values())), homes
    return shards or others or [ADAPTER] * (ADAPTER in files), {}


def _is_inside(name: str) -> bool:
    """The name is checked, not its target: the hub's cache is made of links. Windows knows both slashes."""
    return not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts and name.isprintable()


def _read_index(index: Path) -> dict[str, str]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise CheckpointError(f"{index} needs a `weight_map` from tensor names to file names")
    for shard, name in {shard: name for name, shard in reversed(homes.items())}.items():
        if not _is_inside(shard):
            raise CheckpointError(f"{index} puts tensor {name!r} in {shard!r}, which is outside the folder")
    return homes
