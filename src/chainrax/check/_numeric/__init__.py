"""Comparing a rule with finite differences, in double precision."""
