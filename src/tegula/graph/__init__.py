"""Whole models as tensor graphs: fused, laid out, packed, and run in one native call. It needs no torch."""

from tegula.graph.explanation import Explanation
from tegula.graph.ir import GraphError
from tegula.graph.module import Module, load
from tegula.graph.tracing import trace

__all__ = ["Explanation", "GraphError", "Module", "load", "trace"]
