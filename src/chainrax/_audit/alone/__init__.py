"""Checking one rule by itself, at inputs that the program gave it."""
