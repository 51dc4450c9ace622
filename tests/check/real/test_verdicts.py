"""The checker's verdict on each case fits the truth that `test_truths.py` shows."""

import jax
import pytest

import chainrax as cr
from tests.check.real.case import ACCEPTED
from tests.check.real.catalogue import CASES
from tests.check.selection import some

pytestmark = pytest.mark.slow

# The wrong verdicts that remain. The benchmark counts them too.
KNOWN_MISSES = {
    # The rule is right in float64, and only loses digits in float32.
    "DoublyTruncatedPowerLaw.icdf with alpha = -1": "pass",
}


# One for each way to a verdict that the cases written for the tests do not take.
NAMED = [
    *KNOWN_MISSES,
    "bisection of a bracket that moves",
    "complex singular vectors",
    "norm at 0",
    "odeint to a loose tolerance",
    "odeint, with 1% in whole leaf",
    "spence between 1 and 2",
]


@pytest.mark.parametrize("case", some(CASES, every=11, named=NAMED))
def test_the_verdict(case, standard_promotion):
    with jax.enable_x64(case.x64):
        report = cr.check_rrule(case.fn, *case.make_args())
    if case.name in KNOWN_MISSES:
        assert report.status == KNOWN_MISSES[case.name], "no longer a known miss"
    else:
        assert report.status in ACCEPTED[case.truth], report
