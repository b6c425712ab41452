"""Runs a kernel's Python source on symbolic tiles, leaving IR behind."""
