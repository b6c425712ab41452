"""Every private name of torch that Tegula uses, so that a new release of torch breaks one file and its test.

Importing this module does not import torch. A name in `PATHS` is looked up when it is first used.
"""

import ctypes
import pkgutil
import sys
from typing import Any

PATHS = {
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "are_algorithms_deterministic": "torch._C:_get_deterministic_algorithms",
    "are_transforms_active": "torch._C:_are_functorch_transforms_active",
    "copy_to": "torch:ops.aten._to_copy.default",
    "core_decompositions": "torch._decomp:_core_aten_decompositions_post_autograd",
    "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "empty_on_host": "torch:_C._dynamo.guards._empty_strided_cpu",
    "functorch_interpreter": "torch._C._functorch:peek_interpreter_stack",
    "fused_attention": "torch:ops.aten._native_multi_head_attention.default",
    "fused_encoder_layer": "torch:ops.aten._transformer_encoder_layer_fwd.default",
    "get_decompositions": "torch._decomp:get_decompositions",
    "increment_versions": "torch._C:_increment_version",
    "is_alias_of": "torch._C:_is_alias_of",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "is_from_module_state": "torch._dynamo.source:is_from_unspecialized_param_buffer_source",
    "is_function_mode_enabled": "torch._C:_is_torch_function_mode_enabled",
    "is_jit_tracing": "torch._C:_is_tracing",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "numpy": "torch._numpy",
    "profiler_globals": "torch.autograd.profiler:__dict__",
    "to_dlpack": "torch._C:_to_dlpack_versioned",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "without_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
}
IS_PROFILING = "_is_profiler_enabled"
"""Among `profiler_globals`. Asking C++ would cost a tenth of a launch."""
THREAD_COUNT_SYMBOL = "_ZN2at15get_num_threadsEv"
"""`at::get_num_threads()`, which also applies torch's setting to a new thread."""
CONVOLUTION_METHOD, TRANSPOSED_CONVOLUTION_METHOD = "_conv_forward", "_output_padding"
"""What the forward of each kind of convolution calls, and a subclass may override."""


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = pkgutil.resolve_name(PATHS[name])
    return found


def dual_level_variable() -> tuple[dict[str, Any], str]:
    """Where `is_in_dual_level` looks."""
    return vars(sys.modules["torch.autograd.forward_ad"]), "_current_level"


def is_in_dual_level() -> bool:
    """Whether tensors may carry the tangents of forward-mode differentiation."""
    level: int = sys.modules["torch.autograd.forward_ad"]._current_level
    return level >= 0


def is_fx_tracing() -> bool:
    """Whether `make_fx`, or something built on it, is recording this thread's operators."""
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracer is not None and tracer.get_proxy_mode() is not None


def is_pre_dispatch_tracing() -> bool:
    """Such a tracer, as `torch.export` has, is not on the stack of dispatch modes."""
    c = sys.modules["torch"]._C
    return bool(c._dispatch_tls_is_dispatch_key_included(c.DispatchKey.PreDispatch))


def is_python_dispatch_enabled() -> bool:
    """Whether modes and subclasses get to see operators."""
    c = sys.modules["torch"]._C
    return not c._dispatch_tls_is_dispatch_key_excluded(c.DispatchKey.Python)


def below_autograd(overload: Any, keys: Any, *arguments: Any) -> Any:
    """Passes a call on from an operator's Autograd kernel."""
    c = sys.modules["torch"]._C
    with c._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & c._after_autograd_keyset, *arguments)


def destroy_library(library: Any) -> None:
    library._destroy()


def tracing_keys() -> int:
    """The dispatch keys of which a tracer turns on at least one, in 16 bits each."""
    keys = map(sys.modules["torch"]._C._dispatch_key_parse, ("Tracer", "Python", "PreDispatch"))
    return sum(int(key) << 16 * index for index, key in enumerate(keys))


def shared_library() -> ctypes.CDLL:
    """Finds the symbols of torch's C++ libraries, and of those that they load."""
    return ctypes.CDLL(sys.modules["torch._C"].__file__)


def gpu_stream_getter() -> Any:
    """A function from a GPU's number to its current stream. The public way takes microseconds."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream


def autograd_queries() -> list[int]:
    """The addresses of three C++ functions that give a bool and never throw, or zeros.

    They say whether this thread includes a dispatch key, whether gradients are on, and whether a `TensorImpl`
    requires one. A tensor's `TensorImpl` is the first of three words after its object's header.
    """
    names = (
        "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
        "_ZN3c108GradMode10is_enabledEv",
        "_ZNK3c1010TensorImpl13requires_gradEv",
    )
    torch, library = sys.modules["torch"], shared_library()
    has_known_layout = torch._C.TensorBase.__basicsize__ == object.__basicsize__ + 3 * 8
    # Windows spells the names otherwise.
    if not has_known_layout or not all(hasattr(library, name) for name in names):
        return [0] * len(names)
    return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names]


def shard_by_every_argument(overload: Any) -> None:
    """DTensor would otherwise reuse a decision for a call that differs in a string or a float."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[overload] = RuntimeSchemaInfo(0)


def parameters_of(module: Any) -> dict[str, Any]:
    """The module's own table, in which an absent bias is None. Reading it skips `Module.__getattr__`."""
    parameters: dict[str, Any] = module._parameters
    return parameters


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def schema_of(overload: Any) -> Any:
    return overload._schema


def can_decompose(overload: Any) -> bool:
    return bool(overload._can_decompose())


def base_of(tensor: Any) -> Any:
    """The tensor that autograd takes this one to be a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def boxed(function: Any) -> Any:
    """Tells AOTAutograd that the function takes its arguments as one list."""
    function._boxed_call = True
    return function


def is_module_state(placeholder: Any) -> bool:
    """Whether an input of a graph that dynamo made is a module's parameter or buffer."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and bool(__getattr__("is_from_module_state")(source))


def symbol_hints(size: Any) -> dict[str, int]:
    """The values that the symbols of a `SymInt` had when it was traced."""
    values = size.node.shape_env.backed_var_to_val
    return {symbol.name: int(values[symbol]) for symbol in size.node.expr.free_symbols if symbol in values}


def export_guards(program: Any) -> list[Any]:
    """The claims about sizes on which an exported program rests. One that was loaded has only their text."""
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    scope = next((x.fake_mode.shape_env for x in examples if hasattr(x, "fake_mode")), None)
    if not program._guards_code:
        return []
    claims = [scope.replace(guard.expr) for guard in scope.guards] if scope else []
    return claims or list(program._guards_code)
