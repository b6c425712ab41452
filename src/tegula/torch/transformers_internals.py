"""Every private name of transformers that Tegula uses, so that a new release breaks one file and its test.

Importing this module does not import transformers.
"""

import functools
from collections.abc import Collection, Iterable
from typing import Any


def attention_implementation(config: Any) -> Any:
    """None also for what is no config."""
    return getattr(config, "_attn_implementation", None)


def set_attention_implementation(config: Any, name: str | None) -> None:
    """Of this config alone. transformers' own setter would reach its sub-configs too."""
    config._attn_implementation_internal = name


def experts_implementation(config: Any) -> Any:
    return config._experts_implementation


def set_experts_implementation(config: Any, name: str | None) -> None:
    config._experts_implementation_internal = name


def uses_attention_interface(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def has_fused_attention(model: Any) -> bool:
    """Whether the model can do without the attention weights."""
    return bool(model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn)


def collected_outputs() -> Collection[str]:
    """The extra outputs, such as "attentions", that the running forward pass was asked for."""
    from transformers.utils import output_capturing

    return output_capturing._active_collector.get() or ()


def count_as_eager(name: str) -> None:
    """Lets `config.output_attentions = True` pass under this implementation, which then gives way to "eager".

    transformers' setter accepts no name but that one, and offers no hook.
    """
    from transformers import PreTrainedConfig

    stock = PreTrainedConfig.output_attentions

    @functools.wraps(stock.fset)
    def setter(config: Any, value: bool) -> None:
        if value and attention_implementation(config) == name:
            set_attention_implementation(config, "eager")
        stock.fset(config, value)

    PreTrainedConfig.output_attentions = stock.setter(setter)


def has_default_gate(experts: Any) -> bool:
    from transformers.integrations import moe

    return vars(experts).get("_apply_gate", type(experts)._apply_gate) is moe._default_apply_gate


def apply_gate(experts: Any, gate_up: Any) -> Any:
    return experts._apply_gate(gate_up)


def is_expert_parallel(experts: Any) -> bool:
    return bool(vars(experts).get("_is_expert_parallel"))


def hub_kernels(layer: Any) -> Collection[Any]:
    """The modules that stand for the functions which the `kernels` package may replace."""
    return list(vars(layer).get("_kernel_funcs", {}).values())


def float32_modules(model: Any) -> Collection[str]:
    return model._keep_in_fp32_modules or ()


def forget_weight_conversions(model: Any) -> None:
    """`save_pretrained` then writes the weights as the model holds them, not as its checkpoint did."""
    model._weight_conversions = []


def is_auto_class(candidate: Any) -> bool:
    return hasattr(candidate, "_model_mapping")


def model_class_of(auto_class: Any, config: Any) -> Any:
    """What `auto_class` would build from this config, or None."""
    from transformers.models.auto import auto_factory

    mapping = auto_class._model_mapping
    return auto_factory._get_model_class(config, mapping) if type(config) in mapping else None


def ignored_tensors(model: Any) -> Collection[str]:
    """Patterns for the stored tensors that the model's authors know it does not need."""
    return model._keys_to_ignore_on_load_unexpected or ()


def parameter_names(model: Any, stored: Iterable[str]) -> dict[str, str | None]:
    """Where loading would put each stored tensor. None if nowhere, or if another tensor goes there first."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    changes, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings, converters = (
        [x for x in changes if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    targets: dict[str, str | None] = {}
    taken = set()
    for name in sorted(stored, key=lambda name: name not in state):
        target, converter = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, converter = name, None
        targets[name] = target if target in state and (converter or target not in taken) else None
        taken.add(target)
    return targets
