"""Benchmarks. Run `python -m bench --help`."""
