"""`tegula bench`."""

from typing import Annotated

import typer

from tegula.cli import models, output
from tegula.cli.arguments import Exact, MaxError, Quantize, find_op, parse_call
from tegula.errors import ArgumentError


def bench(
    what: Annotated[str, typer.Argument(help="`targets`, `llm`, or an op's name.")] = "targets",
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Groups of targets; a model; or the op's arguments.")
    ] = None,
    quantize: Quantize = None,
    exact: Exact = False,
    max_error: MaxError = None,
    threads: Annotated[
        int | None, typer.Option(help="By default, 2 for the targets, and all for the rest.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Time the speed targets beside their peers, a model, or any op."""
    import tegula

    if threads is not None or what == "targets":
        tegula.set_num_threads(2 if threads is None else threads)
    if what == "targets":
        _targets(arguments or [], as_json)
    elif what != "llm":
        _op(what, arguments, max_error, as_json)
    elif arguments and len(arguments) == 1:
        _llm(arguments[0], quantize, exact, as_json)
    else:
        raise ArgumentError("`tegula bench llm` takes one model")


def _targets(groups: list[str], as_json: bool) -> None:
    from tegula.bench import targets

    results = list(targets.run(groups, output.note))
    if as_json:
        output.print_json([vars(result) | {"met": result.met} for result in results])
        return
    rows = (
        (
            x.work,
            x.peer,
            output.duration(x.seconds),
            output.duration(x.peer_seconds),
            f"{x.ratio:.2f}",
            f"{x.target:.2f}",
            "met" if x.met else "missed",
        )
        for x in results
    )
    output.print_table(("Work", "Peer", "Ours", "Theirs", "Theirs / ours", "Target", ""), rows)


def _llm(name: str, quantize: str | None, exact: bool, as_json: bool) -> None:
    from tegula.bench import models as speeds

    with models.loaded(name, quantize, exact) as model:
        measured = speeds.measure(model)
    if as_json:
        output.print_json({"model": name, "quantize": quantize, "exact": exact, **measured})
    else:
        rows = [
            (f"{kind}, {measured[f'{kind}_tokens']} tokens", f"{measured[f'{kind}_tokens_per_s']:.1f}")
            for kind in ("prompt", "decode")
        ]
        output.print_table(("Work", "Tokens a second"), rows)


def _op(name: str, arguments: list[str] | None, max_error: float | None, as_json: bool) -> None:
    from tegula import dispatch
    from tegula.bench import any_op

    op = find_op(name)
    with dispatch.policy(max_error=max_error):
        found = any_op.measure(op, parse_call(op, arguments))
    if as_json:
        output.print_json([vars(each) for each in found])
        return
    output.note(found[0].call)
    rows = (
        (
            x.kernel,
            output.duration(x.median_seconds),
            output.duration(x.spread_seconds),
            f"{x.gb_per_s:.1f}",
            f"{x.gflop_per_s:.1f}",
            f"{x.roofline_share:.0%}",
        )
        for x in found
    )
    output.print_table(
        ("Kernel, chosen first", "Median", "Spread", "GB/s", "GFLOP/s", "Of the roofline"), rows
    )
