"""The part of a large set of cases that the tests run.

`CHAINRAX_ALL_CASES=1` runs every case, as `benchmarks/checker.py` does.
"""

import os

import pytest


def some(cases, *, every, named=(), quick=()):
    """Parameters for a sample of the cases, and for those that are asked for by name.

    Only the `quick` ones are not marked as slow.
    """
    if unknown := {*named, *quick} - {case.name for case in cases}:
        raise ValueError(f"There are no cases with the names {sorted(unknown)}.")
    every = 1 if os.environ.get("CHAINRAX_ALL_CASES") else every
    return [
        pytest.param(
            case, id=case.name, marks=[] if case.name in quick else [pytest.mark.slow]
        )
        for number, case in enumerate(cases)
        if number % every == 0 or case.name in (*named, *quick)
    ]
