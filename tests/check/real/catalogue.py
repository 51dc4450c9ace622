"""The cases that call real code. `benchmarks/checker.py` scores checkers on them."""

from tests.check.real import planted

CASES = [*planted.UNTOUCHED.values(), *planted.CASES]
