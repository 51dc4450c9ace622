"""`special=True`: faults that show only at 0, 1, -1, or at a special matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from tests.check.gradient_cases import _rule

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.float32([0.3, -0.6, 1.7])
A = np.float32([[2, 0.5], [0.25, 3]])


def sine_wrong_where(is_special):
    return _rule(jnp.sin, lambda x, dy: (jnp.where(is_special(x), 0, dy * jnp.cos(x)),))


def determinant(a):
    return a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]


def through_the_inverse(a, dy):
    return (dy * determinant(a) * jnp.linalg.inv(a).T,)


@pytest.mark.parametrize(
    ("f", "x", "words"),
    [
        (sine_wrong_where(lambda x: x == 0), X, "with args[0] = 0"),
        (sine_wrong_where(lambda x: (x == -1).sum() == 1), X, "] = -1"),
        (sine_wrong_where(lambda a: (a == np.eye(2)).all()), A, "the identity"),
        (_rule(determinant, through_the_inverse), A, "NaN"),
    ],
)
def test_a_fault_at_a_special_point(f, x, words):
    (finding,) = cr.check_rrule(f, x, special=True).findings
    assert finding.status == "fail"
    assert finding.message.startswith("with args[0]")
    assert words in finding.message


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (jnp.abs, "a kink or a jump: args[0] = 0;"),
        (lambda x: 1 / (x - 1), "not finite: args[0] = 1;"),
        (jnp.cbrt, "inconclusive there: args[0] = 0;"),
    ],
)
def test_a_point_without_a_derivative_is_skipped_and_named(f, reason):
    report = cr.check_rrule(f, X, special=True)
    assert report.ok, report
    assert reason in str(report)


@pytest.mark.slow
def test_a_jump_that_no_single_element_shows():
    def upper(a):
        return jax.scipy.linalg.lu(a)[1:]

    a = np.random.default_rng(0).standard_normal((3, 3), "f4")
    report = cr.check_rrule(upper, a, special=True)
    assert report.ok, report
    assert "a kink or a jump: args[0] = 0;" in str(report)


@pytest.mark.parametrize(("slope", "status"), [(-0.5, "pass"), (-1.0, "fail")])
def test_noise_beside_a_special_case_does_not_hide_it(slope, status):
    def f(a):
        return jnp.where(a == 1, 1.0, jnp.log(a) / jnp.where(a == 1, 1, a - 1))

    def pullback(a, dy):
        general = 1 / (a * (a - 1)) - jnp.log(a) / (a - 1) ** 2
        return (dy * jnp.where(a == 1, slope, general),)

    assert cr.check_rrule(_rule(f, pullback), 2.0, special=True).status == status


def test_the_second_order_is_checked_there_too():
    square = jax.custom_jvp(jnp.square)
    square.defjvps(lambda dx, y, x: 2 * jnp.where(x == 0, 0, x) * dx)
    assert cr.check_frule(square, 2.0, special=True).ok
    (finding,) = cr.check_frule(square, 2.0, special=True, order=2).findings
    assert finding.message.startswith("at second order, with args[0] = 0")
