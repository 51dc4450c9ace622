"""Splines along axes whose samples are not evenly spaced, in XLA operations."""
