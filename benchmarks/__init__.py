"""Benchmarks. Run one from the checkout: `python benchmarks/sampler.py`."""
