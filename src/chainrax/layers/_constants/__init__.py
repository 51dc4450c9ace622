"""Constants and functions as part of a tree's structure, which JAX compares."""
