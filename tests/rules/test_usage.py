"""Calls that are the wrong way round get the right way in their error."""

import jax.numpy as jnp
import pytest

import chainrax as cr


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cr.rrule(1.0, jnp.sin), r"rrule\(f, \*args\)"),
        (lambda: cr.frule(1.0, (), ()), r"frule\(f, primals, tangents\)"),
        (lambda: cr.gradient(1.0, jnp.sin), r"gradient\(f, \*args\)"),
        (lambda: cr.explain(1.0, jnp.sin), r"explain\(f, \*args\)"),
        (lambda: cr.custom_rule(True), r"custom_rule\(forward=True\)"),
        (lambda: cr.scalar_rule(jnp.sin)(1.0), "with its partials"),
        (lambda: cr.non_differentiable(1.0), r"ignore_derivatives\(x\)"),
        (lambda: cr.show_gradient("label", 1.0), r"show_gradient\(x, label\)"),
        (lambda: cr.Thunk(1.0), r"Thunk\(lambda: \.\.\.\)"),
        (lambda: cr.custom_rule(abs).def_example((1.0,)), r"def_example\(lambda"),
    ],
)
def test_the_usage_is_shown(action, message):
    with pytest.raises(TypeError, match=message):
        action()
