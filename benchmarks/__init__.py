"""Benchmarks. Run them from a checkout, on an idle machine: `python -m benchmarks.NAME --help`."""
