"""Rerunning a function, traced as the user gave it, in double precision."""
