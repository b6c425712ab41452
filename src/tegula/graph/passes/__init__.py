"""The rewrites between a front end's graph and its schedule. Each keeps NaNs, infinities and casts."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from tegula import debug
from tegula.compiler.semantics import Array
from tegula.graph import primitives
from tegula.graph.ir import Graph
from tegula.graph.passes.epilogues import fuse_epilogues
from tegula.graph.passes.folding import fold_batch_norms, fold_constants, fold_paddings, own_constants
from tegula.graph.passes.gathers import split_gathers
from tegula.graph.passes.products import (
    decode_in_parts,
    join_products,
    memory_for,
    pack_weights,
    quantize_weights,
    restore_batches,
)
from tegula.graph.passes.recognition import recognise_ops
from tegula.graph.rewriting import verify


def finish(graph: Graph, quantize: str | None = None, borrowed: Iterable[Array] = ()) -> Graph:
    """Ready to schedule. It shares no memory with the `borrowed` arrays."""
    with memory_for(sum(primitives.spec_of(x).nbytes for x in graph.nodes() if x.kind == "constant")):
        return own_constants(pack_weights(optimize(graph, quantize)), borrowed)


def optimize(graph: Graph, quantize: str | None = None) -> Graph:
    for step in (
        fold_constants,
        restore_batches,
        decode_in_parts,
        recognise_ops,
        split_gathers,
        fold_paddings,
        fold_batch_norms,
        fold_constants,
        fuse_epilogues,
        join_products,
        fold_constants,
        functools.partial(quantize_weights, format=quantize),
    ):
        graph = step(graph)
    verify(graph)
    debug.show("graph", "the optimized graph", lambda: str(graph))
    return graph
