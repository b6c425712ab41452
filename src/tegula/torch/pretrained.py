"""Loads a checkpoint into a transformers model. Quantized weights stay packed, in their own format."""

import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers

from tegula import quant
from tegula.errors import ArgumentTypeError, CheckpointError
from tegula.quant import Checkpoint
from tegula.quant.files import read_json
from tegula.quant.locate import locate
from tegula.torch import gguf_models, layers, quantizer, quantizing
from tegula.torch.acceleration import accelerate
from tegula.torch.packed import as_tensor, is_packed

_MLX_EXPERTS = re.compile(r"(.*)\.switch_mlp\.(gate|up|down)_proj\.weight")
_QUANTIZATION_KEYS = ("quantization", "quantization_config")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """An accelerated model from a GGUF file, or from an MLX, NF4, AWQ or plain checkpoint.

    `quantize` packs the weights that are not packed yet. `model_class`, such as `AutoModel`, is by default
    the class that the config names. Other options, such as `dtype`, go to transformers.
    """
    if quantize is not None:
        quantizing.check(quantize)
    # transformers then lists what is wrong, for `_check_whole`.
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    path = locate(name_or_path)
    folder = path if path.is_dir() else path.parent
    is_gguf = path.is_file() and path.suffix != ".safetensors"
    stored = read_json(folder / "config.json") if not is_gguf else {}
    settings = next(filter(None, map(stored.get, _QUANTIZATION_KEYS)), None)
    is_ours = isinstance(settings, dict) and settings.get("quant_method") == quantizer.METHOD
    if not is_gguf and (settings is None or is_ours):
        config = _config(folder)
        model, problems = _class_for(config, model_class).from_pretrained(folder, **options)
    else:
        checkpoint = quant.load(path)
        config = gguf_models.read_config(checkpoint) if is_gguf else _config(folder, *_QUANTIZATION_KEYS)
        model, problems = _from_checkpoint(checkpoint, config, _class_for(config, model_class), options)
        if not is_gguf and model.can_generate() and (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        model.config.name_or_path = model.name_or_path = os.fspath(name_or_path)
    _check_whole(path, model, problems, has_new_head=model_class is not None)
    quantizing.announce(accelerate(model, quantize))
    return model


def _config(folder: Path, *dropped: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise CheckpointError(f"{folder}: {str(error).strip().partition(chr(10))[0]}") from None
    for each in (config, config.get_text_config()):
        for name in dropped:
            vars(each).pop(name, None)
    return config


def _class_for(config: Any, asked: Any) -> Any:
    if asked is None:
        named = (getattr(transformers, str(name), None) for name in config.architectures or ())
        models = (x for x in named if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel))
        if found := next(models, None):
            return found
        kinds = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel")
        autos = [getattr(transformers, kind) for kind in kinds]
        asked = next((auto for auto in autos if type(config) in auto._model_mapping), autos[-1])
    if not hasattr(asked, "from_pretrained"):
        raise ArgumentTypeError(f"`model_class` must be a model class of transformers, got {asked!r}")
    if not hasattr(asked, "_model_mapping"):
        return asked
    if type(config) not in asked._model_mapping:
        raise CheckpointError(f"{asked.__name__} has no model of the type {config.model_type!r}")
    return transformers.models.auto.auto_factory._get_model_class(config, asked._model_mapping)


def _from_checkpoint(checkpoint: Checkpoint, config: Any, model_class: Any, options: Any) -> Any:
    with torch.device("meta"):
        skeleton = model_class(config)
    if checkpoint.metadata:
        state = gguf_models.read_state(checkpoint, skeleton)
        config.dtype = config.dtype or torch.float32
    else:
        state = _read_state(checkpoint, skeleton)
    # The skeleton has settled on implementations, which the options may ask to differ.
    config._attn_implementation = config._experts_implementation = None
    fields = {name: options.pop(name) for name in list(options) if name != "dtype" and hasattr(config, name)}
    config.update(fields)
    model, problems = model_class.from_pretrained(None, config=config, state_dict=state, **options)
    for parameter in filter(is_packed, model.parameters()):
        parameter.requires_grad_(False)
    return model, problems


def _read_state(checkpoint: Checkpoint, skeleton: Any) -> dict[str, torch.Tensor]:
    """Quantizers store every layer as `[N, K]`, also one that the model keeps the other way round."""
    prefix = f"{skeleton.base_model_prefix}."
    transposed = {
        f"{name.removeprefix(prefix)}.weight"
        for name, module in skeleton.named_modules()
        if isinstance(module, layers.transposed_linear_class())
    }
    state = {}
    for name in checkpoint:
        if not (match := _MLX_EXPERTS.fullmatch(name)):
            tensor = as_tensor(checkpoint[name])
            state[name] = (
                tensor.t() if is_packed(tensor) and name.removeprefix(prefix) in transposed else tensor
            )
        elif match[2] == "down":
            state[f"{match[1]}.experts.down_proj"] = as_tensor(checkpoint[name])
        elif match[2] == "gate" and (up := f"{match[1]}.switch_mlp.up_proj.weight") in checkpoint:
            state[f"{match[1]}.experts.gate_up_proj"] = torch.cat(
                [as_tensor(checkpoint[x]) for x in (name, up)], 1
            )
    return state


def _check_whole(path: Path, model: Any, problems: Any, *, has_new_head: bool) -> None:
    """transformers would fill the gaps with random numbers."""
    if mismatched := sorted(problems["mismatched_keys"]):
        name, found, wanted = mismatched[0]
        raise CheckpointError(
            f"{path}: {name!r} has the shape {tuple(found)}, but the config needs {tuple(wanted)}"
        )
    missing = sorted(problems["missing_keys"])
    if has_new_head and model.base_model is not model:
        missing = [name for name in missing if name.startswith(f"{model.base_model_prefix}.")]
    if missing:
        raise CheckpointError(
            f"{path} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]!r}"
        )
