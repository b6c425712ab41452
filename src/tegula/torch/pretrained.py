"""Loads a checkpoint into a transformers model. Quantized weights stay packed, in their own format."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers

from tegula import quant
from tegula.errors import ArgumentError, ArgumentTypeError, CheckpointError, TegulaWarning
from tegula.quant import Checkpoint
from tegula.quant.files import read_json
from tegula.quant.gguf_vocabulary import Vocabulary
from tegula.quant.locate import HUB_FILES, locate
from tegula.torch import gguf_models, layers, quantizer, quantizing
from tegula.torch.acceleration import accelerate
from tegula.torch.packed import as_tensor, is_packed

_MLX_EXPERTS = re.compile(r"(.*)\.switch_mlp\.(gate|up|down)_proj\.weight")
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)[/:](\w[\w./-]*\.gguf)")
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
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
    if "subfolder" in options or "quantization_config" in options:
        raise ArgumentError("give a subfolder as part of the path, and a format as `quantize=`")
    if quantize is not None:
        quantizing.check(quantize)
    # transformers then lists what is wrong, for `_check_whole`.
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    name, source = os.fspath(name_or_path), {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    path = _find(
        os.path.join(name, options.pop("gguf_file")) if "gguf_file" in options else name_or_path, source
    )
    folder = path if path.is_dir() else path.parent
    is_gguf = path.is_file() and path.suffix not in (".safetensors", ".json")
    settings = None if is_gguf else _quantization_of(folder)
    if not is_gguf and (settings is None or settings.get("quant_method") == quantizer.METHOD):
        loader = _class_for(_config(folder), model_class)
        model, problems = loader.from_pretrained(
            folder if os.path.exists(name) else name, **source, **options
        )
    else:
        checkpoint = quant.load(path)
        config = gguf_models.read_config(checkpoint) if is_gguf else _config(folder, *_QUANTIZATION_KEYS)
        model, problems = _from_checkpoint(checkpoint, config, _class_for(config, model_class), options)
        if not is_gguf and model.can_generate() and (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        if is_gguf and model.can_generate():
            _stop_as_llama_cpp(model.generation_config, checkpoint)
        model.config.name_or_path = model.name_or_path = name
    _check_whole(path, model, problems, has_new_head=model_class is not None)
    quantizing.announce(accelerate(model, quantize))
    return model


def _stop_as_llama_cpp(settings: Any, checkpoint: Checkpoint) -> None:
    try:
        vocabulary = Vocabulary(checkpoint.metadata)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{checkpoint.path}: its vocabulary is damaged: {error}") from None
    # transformers pads with the first.
    stops = sorted(vocabulary.stop_ids, key=lambda number: (number != vocabulary.roles.get("eos"), number))
    settings.eos_token_id = stops or settings.eos_token_id
    settings.suppress_tokens = sorted(vocabulary.suppressed_ids) or None


def _find(name: str | os.PathLike[str], source: dict[str, Any]) -> Path:
    """A local file or folder. Of a model on the hub that transformers will load, just the config."""
    if not isinstance(name, str) or os.path.exists(os.path.expanduser(name)):
        return locate(name)
    try:
        if match := _HUB_GGUF.fullmatch(name):
            pattern = re.sub(r"-\d{5}(?=-of-\d{5})", "-*", match[2])
            return Path(hub.snapshot_download(match[1], allow_patterns=[pattern], **source), match[2])
        config = Path(hub.hf_hub_download(name, "config.json", **source))
        if _quantization_of(config.parent) is None:
            return config
        return Path(hub.snapshot_download(name, allow_patterns=list(HUB_FILES), **source))
    except Exception as error:  # The client's errors have no common base.
        if source:
            raise CheckpointError(
                f"{name} does not exist here, and the hub did not give it: {error}"
            ) from error
    # It may be a repository of one GGUF file. If not, this says what is wrong.
    return locate(name)


def _quantization_of(folder: Path) -> dict[str, Any] | None:
    settings = next(filter(None, map(read_json(folder / "config.json").get, _QUANTIZATION_KEYS)), None)
    if not isinstance(settings, dict | None):
        raise CheckpointError(f"{folder}: the quantization config must be an object, got {settings!r:.60}")
    return settings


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
    if checkpoint.metadata and not gguf_models.stays_packed(checkpoint):
        path = checkpoint.path
        message = f"{path} is expanded to floats, since its family's weights are not kept packed yet"
        warnings.warn(message, TegulaWarning, stacklevel=3)
        settings = transformers.GgufConfig(dequantize=True)
        return model_class.from_pretrained(
            path.parent, gguf_file=path.name, quantization_config=settings, **options
        )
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
