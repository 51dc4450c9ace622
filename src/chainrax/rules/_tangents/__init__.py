"""Tangents as values: their types, their arithmetic, and fitting them to a primal."""
