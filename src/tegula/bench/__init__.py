"""Benchmarks: the speed targets beside their peers, models, and any op."""
