"""What a check leaves alone is named in its report."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from tests.check.gradient_cases import _rule

X = np.float32([0.5, -1.5])


def dropout(x, rate):
    return x if rate == 0 else x / (1 - rate)


def test_a_python_float_that_steers_the_code_is_a_setting():
    report = cr.check_rrule(lambda x, rate, c: c * dropout(x, rate), X, 0.0, 2.0)
    assert report.ok
    assert report.notes == (
        "Held fixed, since they are settings of the function: args[1].",
    )


def test_any_other_python_float_is_checked():
    f = _rule(lambda x, c: x * c, lambda x, c, dy: (dy * c, 0 * c))
    (finding,) = cr.check_rrule(f, X, 2.0).findings
    assert finding.path == "args[1]"
    assert "fixed=" in finding.message


def test_nondiff_argnums_are_settings():
    f = jax.custom_jvp(lambda c, x: c * x, nondiff_argnums=(0,))
    f.defjvp(lambda c, primals, tangents: (c * primals[0], c * tangents[0]))
    report = cr.check_frule(f, 2.0, X)
    assert report.ok
    assert "settings of the function: args[0]" in str(report)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": "args[1]"}, "fixed= names them: args[1]"),
        ({"directions": (X, cr.ZeroTangent())}, "moves them: args[1]"),
        ({"cotangent": (X, 0 * X)}, "zero there: output[1]"),
        ({"kwargs": {"scale": 2.0}}, "never moved: kwargs['scale']"),
    ],
)
def test_what_an_option_skips(options, words):
    def f(a, b, scale=1.0):
        return scale * a, jnp.sin(b)

    report = cr.check_rrule(f, X, X, **options)
    assert report.ok
    assert words in str(report)
