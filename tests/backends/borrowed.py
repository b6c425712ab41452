"""Lets a GPU back end run the tests of the language and of the CPU's arithmetic."""

from backends import guarded, random_kernels
from backends.cpu import test_elementwise, test_lower, test_mma

_ABOUT_THE_CPU = {"test_code_does_not_grow_with_the_tile", "test_offsets_do_not_wrap_at_32_bits"}


def borrowed(*modules, without=(), only_with_backend=False):
    """A base class with the modules' tests."""
    tests = {
        name: staticmethod(test)
        for module in modules
        for name, test in vars(module).items()
        if name.startswith("test_") and name not in {*_ABOUT_THE_CPU, *without}
        if not only_with_backend or "backend" in test.__code__.co_varnames[: test.__code__.co_argcount]
    }
    return type("Borrowed", (), tests)


def launch_on_instead(monkeypatch, name):
    """What the borrowed tests launch on the CPU goes to the back end `name`."""

    def launch_on(backend, *arguments):
        guarded.launch_on(name if backend == "cpu" else backend, *arguments)

    for module in (random_kernels, test_elementwise, test_lower, test_mma):
        monkeypatch.setattr(module, "launch_on", launch_on)
