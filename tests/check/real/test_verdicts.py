"""The checker's verdict on each case fits the truth that `test_truths.py` shows."""

import jax
import pytest

import chainrax as cr
from tests.check.real.case import ACCEPTED
from tests.check.real.catalogue import CASES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict(case, standard_promotion):
    with jax.enable_x64(case.x64):
        report = cr.check_rrule(case.fn, *case.make_args())
    assert report.status in ACCEPTED[case.truth], report
