"""Draws results as PNG images."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tegula.bench import harness
from tegula.bench.harness import Result
from tegula.bench.record import Limits

# These stay apart for colour-blind readers.
_MET, _MISSED, _UNJUDGED = "#0072b2", "#d55e00", "#999999"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vP"
_ROW_INCHES = 0.21

Groups = Mapping[str, Sequence[Result]]


def ratios(groups: Groups, caption: str) -> bytes:
    """A bar for each result, from parity to its ratio, and a tick at its target."""
    places, results, place = [], [], 0.0
    for group in groups.values():
        for result in group:
            places.append(place := place + 1)
            results.append(result)
        place += 0.6
    axes = _axes(10, 1.4 + _ROW_INCHES * place)
    for label, colour in (("target met", _MET), ("target missed", _MISSED), ("no target", _UNJUDGED)):
        if rows := [(y, x.ratio - 1) for y, x in zip(places, results, strict=True) if _colour(x) == colour]:
            axes.barh(*zip(*rows, strict=True), height=0.7, left=1, color=colour, label=label)
    goals = [x.target or np.nan for x in results]
    axes.scatter(goals, places, marker="|", s=130, color="black", zorder=3, label="target")
    for y, x in zip(places, results, strict=True):
        share = "" if x.bandwidth_share is None else f", {x.bandwidth_share:.0%} of bandwidth"
        end = max(x.ratio, x.target or 1, 1), y
        axes.annotate(f"{x.ratio:.2f}{share}", end, (5, 0), textcoords="offset points", va="center", size=8)
    axes.set_yticks(places, [f"{x.work} vs {x.peer}" for x in results], size=8, parse_math=False)
    spanned = [1, *(x.ratio for x in results), *(x.target or 1 for x in results)]
    axes.set_xscale("log")
    ticks = (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlim=(min(spanned) / 1.2, max(spanned) * 2), ylim=(place + 0.2, 0.2))
    axes.set_xlabel("The peer's time over ours; above 1, Tegula is faster")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.figure.legend(loc="outside lower right", ncols=4, frameon=False)
    return _png(axes, f"Tegula beside its peers: {caption}")


def roofline(groups: Groups, limits: Limits, caption: str) -> bytes:
    axes, intensities = _axes(9, 6.5), [1.0, 100.0]
    for number, (name, results) in enumerate(groups.items()):
        colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]
        for integers in sorted({x.integers for x in results}):
            chosen = [(x.flops, x.nbytes, x.seconds) for x in results if x.integers == integers]
            flops, nbytes, seconds = np.array(chosen).T
            style = {"marker": marker, "edgecolors": colour, "facecolors": "none" if integers else colour}
            axes.scatter(
                flops / nbytes,
                flops / seconds / 1e9,
                s=30,
                label=f"ours in group {name}" + ", on integers" * integers,
                zorder=3,
                **style,
            )
            intensities += list(flops / nbytes)
    span = np.geomspace(min(intensities) / 1.5, max(intensities) * 1.5, 500)
    for name, peak, line in (
        ("float32", limits.float32_flops_per_second, "-"),
        ("integer", limits.integer_ops_per_second, "--"),
    ):
        roof = np.minimum(span * limits.read_bytes_per_second, peak) / 1e9
        label = f"{limits.read_bytes_per_second / 1e9:.1f} GB/s, and {name} peak of {peak / 1e9:.0f}"
        axes.plot(span, roof, line, color="black", linewidth=1, label=label)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel="Operations for each byte that must move",
        ylabel="Billions of operations a second",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_locator(harness.peer("matplotlib.ticker").LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.figure.legend(loc="outside lower center", ncols=3, fontsize=9, frameon=False)
    return _png(axes, f"Tegula's kernels under the roofline: {caption}")


def _colour(result: Result) -> str:
    return _UNJUDGED if result.target is None else _MET if result.met else _MISSED


def _axes(width: float, height: float) -> Any:
    # Without pyplot, no window system is asked for.
    axes = harness.peer("matplotlib.figure").Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    return axes


def _png(axes: Any, title: str) -> bytes:
    axes.figure.suptitle(title, size=11, parse_math=False)
    axes.figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()
