"""transformers' quantizer interface: packs weights as a model loads, saves them, and reads them back."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tegula.errors import CheckpointError
from tegula.torch import acceleration, packed, quantizing, transformers_internals

METHOD = "tegula"
VERSION = 1


def check_version(version: object) -> None:
    if version != VERSION:
        raise CheckpointError(
            f"the packed model has format version {version!r}, and this Tegula reads {VERSION}"
        )


@register_quantization_config(METHOD)
@dataclass(init=False)
class TegulaConfig(QuantizationConfigMixin):
    """`from_pretrained(name, quantization_config=TegulaConfig("q4_0"))` packs and accelerates a model."""

    def __init__(
        self,
        format: str | None = None,
        weights: Any = None,
        version: int = VERSION,
        quant_method: str = METHOD,
    ) -> None:
        check_version(version)
        if format is not None:
            quantizing.check(format)
        self.quant_method, self.format, self.version = METHOD, format, version
        self.weights = dict(weights or {})
        """The format of each packed weight, by its name. In a file, such a weight is a record of bytes."""


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Lets a record through although it lacks the weight's shape."""
        names = self.quantization_config.weights if self.pre_quantized else ()
        prefix = f"{model.base_model_prefix}."
        return any(
            name in names for name in (param_name, prefix + param_name, param_name.removeprefix(prefix))
        )

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._expected = {
            name: (x.shape, x.dtype) for name, x in model.named_parameters(remove_duplicate=False)
        }

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        return [] if self.pre_quantized else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        restored = {}
        for name, record in model.named_parameters():
            if self.param_needs_quantization(model, name) and record.dtype == torch.uint8:
                shape, dtype = self._expected[name]
                restored[id(record)] = weight = packed.restore(record, dtype, True, f"the weight {name!r}")
                if weight.shape != shape:
                    raise CheckpointError(
                        f"the weight {name!r} has the shape {tuple(weight.shape)}, "
                        f"but the config needs {tuple(shape)}"
                    )
        quantizing.replace(model, restored)
        del self._expected
        acceleration.accelerate(model, None if self.pre_quantized else self.quantization_config.format)
        announce(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Any], dict[str, str]]:
        state, records, formats = model.state_dict(), {}, {}
        for name, tensor in state.items():
            if packed.is_packed(tensor):
                if id(tensor.blob) not in records:
                    records[id(tensor.blob)] = tensor.blob, tensor.record()
                state[name], formats[name] = records[id(tensor.blob)][1], tensor.packed.format
        model.config.quantization_config = TegulaConfig(self.quantization_config.format, formats)
        if not formats:
            del model.config.quantization_config
        return state, {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        return quantizing.dequantize(model)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def announce(model: Any) -> None:
    current = getattr(model, "hf_quantizer", None)
    if not any(map(packed.is_packed, model.parameters())):
        if isinstance(current, Quantizer):
            current.remove_quantization_config(model)
        return
    if current is None:
        model.hf_quantizer = Quantizer(TegulaConfig())
        model.config.quantization_config = model.hf_quantizer.quantization_config
        model.quantization_method = METHOD
    # All that the flag would do is to forbid `half()` and `float()`, which work.
    model.is_quantized = False
    # Saving would otherwise cut records up as if they were the weights of the original checkpoint.
    transformers_internals.forget_weight_conversions(model)
