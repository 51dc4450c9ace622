"""Benchmarks. Run one from the checkout: `python -m benchmarks.sampler`."""
