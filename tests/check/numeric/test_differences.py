"""Richardson's extrapolation, against derivatives known in closed form."""

import numpy as np
import pytest

from chainrax.check._numeric.differences import Differences, Ladder
from chainrax.check._numeric.tolerances import DOUBLE, SAFETY, SINGLE


def estimate(f, x, *, eps=DOUBLE, steps=None):
    ladder = Ladder.around(abs(x), 1.0, eps, loops=False)
    with np.errstate(all="ignore"):
        line = Differences(lambda h: np.array([f(x + h)]), np.array([f(x)]), np.eye(1))
        return line.estimate(ladder.steps() if steps is None else steps, ladder)


@pytest.mark.parametrize("degree", range(1, 8))
def test_one_window_is_exact_up_to_the_sixth_degree(degree):
    value = estimate(lambda x: x**degree, 1.0, steps=0.5 ** np.arange(1.0, 4)).value[0]
    assert (abs(value - degree) < 1e-12) == (degree <= 6)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (np.exp, 1.0, np.e),
        (np.log, 1e-9, 1e9),
        (np.sqrt, 4e12, 2.5e-7),
        (lambda x: np.sin(4096 * x), 1.0, 4096 * np.cos(4096)),
        (lambda x: np.tanh(1e9 * x), 0.0, 1e9),
        (lambda x: abs(x - 1), 1 + 1e-4, 1.0),
    ],
)
def test_the_error_is_small_and_honest(f, x, slope):
    result = estimate(f, x)
    assert result.trouble[0] == ""
    assert abs(result.value[0] - slope) <= SAFETY * result.error[0] < 1e-6 * abs(slope)


def test_the_error_follows_the_precision():
    result = estimate(lambda x: float(np.exp(np.float32(x))), 1.0, eps=SINGLE)
    assert abs(result.value[0] - np.e) <= SAFETY * result.error[0]
    assert 1e-7 < result.error[0] < 1e-3


@pytest.mark.parametrize(
    ("f", "x", "trouble"),
    [
        (lambda x: abs(x - 1) + x**2, 1.0, "kink"),
        (np.floor, 2.0, "jump"),
        (np.sqrt, 0.0, "domain"),
        (np.floor, 2.5, "flat"),
    ],
)
def test_trouble_is_named(f, x, trouble):
    assert estimate(f, x).trouble[0] == trouble
