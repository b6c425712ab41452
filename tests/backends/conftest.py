import random

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A GPU's stand-ins are slow, so a class's `sample` says how many cases run without --full and with it.

    On a real GPU, --full runs them all.
    """
    is_full, classes = config.getoption("--full"), {}
    for item in items:
        if hasattr(getattr(item, "cls", None), "sample") and not (is_full and config.getoption("--gpu")):
            classes.setdefault(item.cls, []).append(item)
    dropped = set()
    for owner, cases in classes.items():
        spare = max(0, len(cases) - owner.sample[is_full])
        dropped.update(random.Random(owner.__name__).sample(cases, spare))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
