"""`reference=`, and the sizes that a report gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax.layers import Dense
from tests.check.gradient_cases import _rule

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.float32([0.3, -1.2, 0.7])


def straight_through(factor):
    sign = jax.custom_jvp(jnp.sign)
    sign.defjvps(lambda dx, y, x: factor * dx * (abs(x) < 1))
    return sign


def clip(x):
    return jnp.clip(x, -1, 1)


@pytest.mark.parametrize("check", [cr.check_rrule, cr.check_frule])
def test_a_surrogate_is_held_to_its_reference(check):
    right = check(straight_through(1), X, reference=clip)
    assert right.ok
    assert "values differ" in right.notes[0]
    (finding,) = check(straight_through(1.02), X, reference=clip).findings
    assert (finding.kind, finding.path) == ("mismatch", "args[0]")
    assert "constant factor" in finding.message


@pytest.mark.parametrize("x", [X, np.linspace(-0.9, 0.9, 60, dtype="f4")])
def test_a_surrogate_without_a_reference_is_named(x):
    (finding,) = cr.check_rrule(straight_through(1), x).findings
    assert (finding.status, finding.kind) == ("fail", "surrogate")
    assert "reference=" in finding.message


def test_the_rules_value_is_still_held_to_the_function():
    f = jax.custom_vjp(jnp.sign)
    f.defvjp(lambda x: (x, None), lambda _, dy: (dy,))
    assert [x.kind for x in cr.check_rrule(f, X, reference=lambda x: x).findings] == [
        "value"
    ]


def test_the_reference_gets_keywords_and_no_leaf_of_the_function():
    cr.test_rrule(
        lambda x, *, n: x**n, X, kwargs={"n": 2}, reference=lambda x, n: n * x * x / 2
    )
    report = cr.check_rrule(Dense(jnp.eye(3)), X, reference=lambda x: x)
    assert report.ok
    assert "does not take them: self.weight" in report.notes[0]


def test_a_reference_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"float32\[3\], but returns float32\[\]"):
        cr.check_rrule(jnp.sin, X, reference=jnp.sum)


def test_the_worst_fault_comes_first_with_its_size():
    f = _rule(lambda a, b: a * b, lambda a, b, dy: (1.003 * dy * b, 1.3 * dy * a))
    worst, slight = cr.check_rrule(f, X, X + 2).findings
    assert (worst.path, worst.error) == ("args[1]", pytest.approx(0.3, 1e-3))
    assert (slight.path, slight.error) == ("args[0]", pytest.approx(0.003, 1e-3))
    assert "30% off" in worst.message


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_fault_just_above_the_stated_resolution_fails(dtype):
    def check(factor):
        def pullback(x, dy):
            return ((np.float32(factor) * dy * jnp.cos(x)).astype(dtype),)

        return cr.check_rrule(_rule(jnp.sin, pullback), X.astype(dtype))

    resolution = check(1).resolution
    assert check(1 + 1.1 * resolution).status == "fail"
    assert check(1 + 0.5 * resolution).ok
