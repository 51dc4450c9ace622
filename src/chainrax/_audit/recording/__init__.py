"""Seeing the rules and gradients of a running program, without changing it."""
