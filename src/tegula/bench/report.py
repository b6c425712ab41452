"""Turns a file of results into a Markdown page and plots, which lie beside it and share its name."""

import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from tegula.bench import plots, record, targets
from tegula.bench.harness import ENOUGH_BANDWIDTH, Result
from tegula.bench.record import BenchRecord, Group, Limits
from tegula.errors import SettingError
from tegula.runtime import disk
from tegula.runtime.timing import duration

TITLES = ("Work", "Peer", "Ours", "Theirs", "Theirs / ours", "Target", "Outcome")
_START, _END = "<!-- `tegula bench report` writes from here. -->\n", "<!-- It writes to here. -->\n"


def write(results: Path) -> list[Path]:
    """Text that the page has around the figures stays."""
    measured, page = record.read(results), results.with_suffix(".md")
    old = page.read_text(encoding="utf-8") if page.exists() else f"# Performance\n\n{_START}{_END}"
    before, _, rest = old.partition(_START)
    _, found, after = rest.partition(_END)
    if not found:
        raise SettingError(
            f"{page} lacks the lines {_START.strip()} and {_END.strip()}, so it was left alone"
        )
    groups = _ordered(measured)
    main = {name: group.results for name, group in groups.items() if name in targets.MAIN_GROUPS}
    other = {name: group.results for name, group in groups.items() if name not in main}
    caption, pictures = (
        f"{measured.machine.cpu} ({measured.machine.model}), {measured.machine.threads} threads",
        {},
    )
    for kind, shown in (("ratios", main), ("other-ratios", other)):
        if any(shown.values()):
            pictures[kind] = plots.ratios(shown, caption)
    if points := {name: placed for name, x in (main | other).items() if (placed := _placed(x))}:
        pictures["roofline"] = plots.roofline(points, typical_limits(measured), caption)
    paths = {kind: results.with_name(f"{results.stem}-{kind}.png") for kind in pictures}
    for kind, path in paths.items():
        disk.write_atomically(path, pictures[kind])
    disk.write_atomically(page, f"{before}{_START}{figures(measured, paths)}{_END}{after}".encode())
    return [page, *paths.values()]


def figures(measured: BenchRecord, pictures: Mapping[str, Path]) -> str:
    def picture(kind: str, text: str) -> list[str]:
        return [f"![{text}]({quote(pictures[kind].name)})"] if kind in pictures else []

    groups = _ordered(measured)
    if not groups:
        return "\nNothing is measured yet.\n\n"
    judged = [x for group in groups.values() for x in group.results if x.target is not None]
    missed = [x for x in judged if not x.met]
    limits = typical_limits(measured)
    blocks = [
        "## Results",
        f"{len(judged) - len(missed)} of {len(judged)} targets are met.",
        *picture("ratios", "The peer's time over ours, for each main target"),
        *(["These are missed:", _table(missed)] if missed else []),
        "### The machine",
        _escaped(f"{measured.machine}. {versions(measured)}."),
        f"It read {limits.read_bytes_per_second / 1e9:.1f} GB/s from memory, and peaked at "
        f"{limits.float32_flops_per_second / 1e9:.0f} GFLOP/s in float32 and "
        f"{limits.integer_ops_per_second / 1e9:.0f} GOP/s on bytes by nibbles.",
        *picture("roofline", "Our kernels under the machine's roofline"),
    ]
    for name, group in groups.items():
        blocks += _section(name, group)
    blocks += picture("other-ratios", "The peer's time over ours, for the other targets")
    return "\n" + "\n\n".join(blocks) + "\n\n"


def cells(result: Result) -> tuple[str, ...]:
    ratio, target = f"{result.ratio:.2f}", "none" if result.target is None else f"{result.target:.3g}"
    if result.bandwidth_share is not None:
        ratio += f"; {result.bandwidth_share:.0%} of bandwidth"
        target += f", or {ENOUGH_BANDWIDTH:.0%}"
    if result.parts:
        worst = min(result.parts, key=lambda part: part.ratio)
        ratio += f"; at worst {worst.ratio:.2f} ({worst.work})"
    outcome = "" if result.target is None else "met" if result.met else "missed"
    return (
        result.work,
        result.peer,
        duration(result.seconds),
        duration(result.peer_seconds),
        ratio,
        target,
        outcome,
    )


def _ordered(measured: BenchRecord) -> dict[str, Group]:
    return {name: measured.groups[name] for name in targets.in_order(measured.groups)}


def _placed(results: Sequence[Result]) -> list[Result]:
    return [x for result in results for x in (result, *result.parts) if x.flops and x.nbytes]


def versions(measured: BenchRecord) -> str:
    pairs = (pair for group in _ordered(measured).values() for pair in group.versions.items())
    return ", ".join(dict.fromkeys(map(" ".join, pairs)))


def typical_limits(measured: BenchRecord) -> Limits:
    """They are measured after each group."""
    rows = (vars(group.limits).values() for group in measured.groups.values())
    return Limits(*map(statistics.median, zip(*rows, strict=True)))


def _section(name: str, group: Group) -> Iterator[str]:
    yield f"### Group `{name}`"
    yield f"{group.summary} Measured on {group.date}."
    if group.results:
        yield _table(group.results)
    if group.left_out:
        yield f"{'The rest' if group.results else 'It'} was left out, because {_escaped(group.left_out)}."


def _table(results: Iterable[Result]) -> str:
    rows = [TITLES, ["---"] * len(TITLES), *([*map(_escaped, cells(x))] for x in results)]
    return "\n".join(f"| {' | '.join(row)} |".replace("| missed |", "| **missed** |") for row in rows)


def _escaped(text: str) -> str:
    """A work can be named after a user's file. An underscore within a word means nothing to Markdown."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
