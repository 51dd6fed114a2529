"""Benchmarks and long checks. Run each from the root of a clone, with `python -m`."""
