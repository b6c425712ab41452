"""One module for each group of speed targets. Its `run()` yields results."""
