"""Helpers that several packages need. Nothing here is public or knows of them."""
