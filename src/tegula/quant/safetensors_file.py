"""Finds the tensors of safetensors files. The library itself maps whole files, and has no NumPy bfloat16."""

from __future__ import annotations

from pathlib import Path, PureWindowsPath
from typing import Any

from tegula.errors import CheckpointError
from tegula.quant.files import (
    JSON_LIMIT,
    are_sizes,
    check_extents,
    faulty,
    opened,
    parse_json,
    read_json,
    siblings,
)
from tegula.quant.formats.base import dtype_named
from tegula.quant.stored import Stored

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


def read_file(path: Path) -> dict[str, Stored]:
    with opened(path) as (file, size):
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, JSON_LIMIT):
            raise CheckpointError(
                f"{path} is truncated, or neither safetensors nor GGUF: "
                f"its header claims {length} bytes, and the file has {size}"
            )
        header = parse_json(file.read(length), f"the header of {path}")
    header.pop("__metadata__", None)
    tensors = {name: _tensor(path, name, entry, 8 + length) for name, entry in header.items()}
    check_extents(tensors.values(), size)
    return tensors


def _tensor(path: Path, name: str, entry: Any, origin: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [int(start), int(stop)]} if (
            are_sizes(shape) and start >= 0
        ):
            if dtype not in _DTYPES:
                raise CheckpointError(f"{path}: tensor {name!r} has the unsupported dtype {dtype!r}")
            tensor = Stored(path, name, origin + start, tuple(shape), dtype_named(_DTYPES[dtype]))
            if tensor.nbytes != stop - start:
                raise faulty(
                    tensor, f"{dtype} of shape {shape} takes {tensor.nbytes} bytes, not {stop - start}"
                )
            return tensor
    raise CheckpointError(f"{path}: tensor {name!r} needs a dtype, a shape and two offsets in the header")


def read_folder(folder: Path) -> dict[str, Stored]:
    homes = _read_index(folder / INDEX) if (folder / INDEX).exists() else {}
    shards = sorted({folder / shard for shard in homes.values()}) or _unlisted_shards(folder)
    tensors: dict[str, Stored] = {}
    for shard in shards:
        for name, tensor in read_file(shard).items():
            if name in tensors and name not in homes:
                raise faulty(tensor, f"it is also in {tensors[name].path.name}")
            if name not in homes or folder / homes[name] == shard:
                tensors[name] = tensor
    if lost := next((name for name in homes if name not in tensors), None):
        raise CheckpointError(f"{folder / homes[lost]} lacks tensor {lost!r}, which {INDEX} puts there")
    return tensors


def _read_index(index: Path) -> dict[str, str]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise CheckpointError(f"{index} needs a `weight_map` from tensor names to file names")
    for shard, name in {shard: name for name, shard in reversed(homes.items())}.items():
        # The name is checked, not its target: the hub's cache is made of links. Windows knows both slashes.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts or not shard.isprintable():
            raise CheckpointError(f"{index} puts tensor {name!r} in {shard!r}, which is outside the folder")
        if not (index.parent / shard).exists():
            raise CheckpointError(f"the shard {index.parent / shard} is missing; it holds tensor {name!r}")
    return homes


def _unlisted_shards(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    shards = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("[!.]*.safetensors"))
    if not shards:
        pickled = [
            file for suffix in ("bin", "pt", "pth", "ckpt") for file in sorted(folder.glob(f"*.{suffix}"))
        ]
        hint = f"; {pickled[0].name} is a pickle, which could run code, so convert it" if pickled else ""
        raise CheckpointError(f"{folder} has no .safetensors or .gguf file{hint}")
    return sorted({*shards, *siblings(shards[0])})
