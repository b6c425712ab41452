"""Runs groups of speed targets."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence

from tegula.bench import groups, harness
from tegula.dispatch.calls import require_known
from tegula.runtime import threads


def run(names: Sequence[str], report: Callable[[str], None]) -> Iterator[harness.Result]:
    """All groups, unless some are named. One whose peer is missing is reported, and left out."""
    known = [module.name for module in pkgutil.iter_modules(groups.__path__)]
    for name in names:
        require_known("group of targets", name, known)
    with harness.peer("threadpoolctl").threadpool_limits(threads.get_num_threads()):
        for name in names or known:
            try:
                for result in importlib.import_module(f"{groups.__name__}.{name}").run():
                    report(f"{name}: {result.work}: {result.ratio:.2f}")
                    yield result
            except harness.MissingPeer as error:
                report(f"{name}: the rest is left out, because {error}")
