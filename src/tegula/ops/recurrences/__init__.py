"""Recurrences over time. Each takes and returns its state, so that a sequence can come in pieces."""

from tegula.ops.recurrences.causal_conv1d import causal_conv1d
from tegula.ops.recurrences.gated_delta_rule import gated_delta_rule
from tegula.ops.recurrences.selective_scan import selective_scan
from tegula.ops.recurrences.ssd_scan import ssd_scan

__all__ = ["causal_conv1d", "gated_delta_rule", "selective_scan", "ssd_scan"]
