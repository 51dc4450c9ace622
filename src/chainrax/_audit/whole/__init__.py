"""Checking one gradient as the program takes it, operation by operation."""
