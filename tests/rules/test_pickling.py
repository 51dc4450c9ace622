"""Rules and tangents cross to other processes, under public names."""

import pickle
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import pytest

import chainrax as cr

SCRIPT = """
import pickle, sys
import cloudpickle
import chainrax as cr

@cr.custom_rule
def square(x):
    return x * x

@square.def_rrule
def square_rrule(x):
    return square(x), lambda dy: 7 * dy

assert pickle.loads(pickle.dumps(square)) is square
sys.stdout.buffer.write(cloudpickle.dumps([square_rrule, square]))
"""


def assert_public(data):
    assert b"chainrax.rules._" not in data


def test_a_script_s_rule_goes_by_name_with_pickle_and_whole_with_cloudpickle():
    data = subprocess.check_output([sys.executable, "-c", SCRIPT])
    assert_public(data)
    rrule, square = pickle.loads(data)
    assert square.rrule_for(1.0) is rrule
    assert jax.value_and_grad(square)(3.0) == (9, 7)


@pytest.mark.parametrize("first", ["function", "rule"])
def test_a_local_rule(first):
    @cr.custom_rule(forward=True)
    def scale(x, factor=2.0):
        """The docstring."""
        return x * factor

    @scale.def_rrule(on=jax.Array, selective=True)
    def rrule(x, *, factor=2.0):
        return scale(x, factor), lambda dy, wanted: 5 * dy * factor

    scale.def_example(lambda: (1.0,), kwargs={"factor": 3.0})
    scale.opt_out(int)
    data = cloudpickle.dumps((rrule if first == "rule" else None, scale))
    assert_public(data)
    _, copy = pickle.loads(data)
    assert copy is not scale
    assert (copy.__name__, copy.__doc__) == ("scale", "The docstring.")
    assert jax.grad(copy)(1.0) == jax.jacfwd(copy)(1.0) == 10
    assert copy.examples[0].kwargs == {"factor": 3.0}
    assert copy.rrule_for(1) is None


def test_a_scalar_rule_and_a_rule_on_a_library_s_function():
    sine = cr.scalar_rule(lambda y, x: 7.0)(jnp.sin)
    assert jax.grad(pickle.loads(cloudpickle.dumps(sine)))(0.0) == 7


def test_tangents():
    tangent = cr.Tangent(
        w=1.0, b=cr.ZeroTangent(), n=cr.NoTangent(), a=cr.not_implemented("why")
    )
    data = pickle.dumps(tangent)
    assert_public(data)
    assert repr(pickle.loads(data)) == repr(tangent)
