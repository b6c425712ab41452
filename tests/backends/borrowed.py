"""Lets a GPU back end run the tests of the language and of the CPU's arithmetic."""

import pytest
from backends import guarded, random_kernels
from backends.cpu import test_elementwise, test_lower, test_mma
from compiler import test_checks, test_control_flow, test_python_objects
from tile import (
    test_cutile_style,
    test_documentation,
    test_examples,
    test_operations,
    test_rounding,
    test_safe_launches,
)

_ABOUT_THE_CPU = {"test_code_does_not_grow_with_the_tile", "test_offsets_do_not_wrap_at_32_bits"}


def _tests_of(*modules, without, only_with_backend=False):
    return {
        name: staticmethod(test)
        for module in modules
        for name, test in vars(module).items()
        if name.startswith("test_") and name not in {*_ABOUT_THE_CPU, *without}
        if not only_with_backend or "backend" in test.__code__.co_varnames[: test.__code__.co_argcount]
    }


@pytest.mark.parametrize("seed", range(400))
def _random_kernel(seed, tmp_path):
    random_kernels.check(seed, tmp_path)


def borrowed(*, without, **samples):
    """Test classes by name. `samples` gives each its `sample`."""
    on_any_backend = {"without": without, "only_with_backend": True}
    suites = {
        "RandomKernels": {"test_it_agrees_with_the_interpreter": staticmethod(_random_kernel)},
        "Examples": _tests_of(test_examples, test_documentation, **on_any_backend),
        "Operations": _tests_of(test_operations, without=without),
        "SafeLaunches": _tests_of(test_safe_launches, without=without),
        "Programs": _tests_of(test_checks, test_control_flow, test_python_objects, **on_any_backend),
        "WholeKernels": _tests_of(test_cutile_style, without=without),
        "Elementwise": _tests_of(test_elementwise, without=without),
        "Lowering": _tests_of(test_lower, without=without),
        "Products": _tests_of(test_mma, without=without),
        "Rounding": _tests_of(test_rounding, without=without),
    }
    return {
        f"Test{name}": type(f"Test{name}", (), tests | {"sample": samples[name]})
        for name, tests in suites.items()
    }


def launch_on_instead(monkeypatch, name):
    """What the borrowed tests launch on the CPU goes to the back end `name`."""

    def launch_on(backend, *arguments):
        guarded.launch_on(name if backend == "cpu" else backend, *arguments)

    for module in (random_kernels, test_elementwise, test_lower, test_mma):
        monkeypatch.setattr(module, "launch_on", launch_on)
