"""A call or a rule of the wrong form gets the right form in its error."""

import jax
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
        (lambda: cr.frule(abs, (1.0,), (None, 1.0)), "function itself has no slot"),
        (lambda: cr.custom_rule(abs).def_rrule(float), r"def_rrule\(on=\.\.\.\)"),
        (lambda: cr.custom_rule(abs).def_rrule(abs, on=1), "expects a class"),
        (lambda: cr.custom_rule(lambda x: x)(1, 2), "<lambda>: too many positional"),
        (lambda: cr.Tangent(w=1.0) * jnp.ones(2), "use chainrax.dot"),
        (lambda: cr.Thunk(1.0), r"Thunk\(lambda: \.\.\.\)"),
        (lambda: cr.custom_rule(abs).def_example((1.0,)), r"def_example\(lambda"),
    ],
)
def test_the_usage_is_shown(action, message):
    with pytest.raises(TypeError, match=message):
        action()


@pytest.mark.parametrize(
    ("frule", "message"),
    [
        (lambda p, t: t[0], r"End it with `return y, dy`"),
        (lambda p, t: (p[0], cr.not_implemented("later")), "output is needed.*later"),
        (lambda p, t, scale: (p[0], t[0]), "'scale' is being differentiated"),
    ],
)
def test_a_malformed_frule(frule, message):
    f = cr.custom_rule(lambda x, scale: x * scale)
    f.def_frule(frule)
    with pytest.raises(cr.RuleError, match=message):
        jax.jvp(f, (1.0, 2.0), (1.0, 1.0))


def test_a_tangent_that_differs_between_devices():
    f = cr.custom_rule(lambda x: x)
    f.def_rrule(lambda x: (x, lambda dy: dy * jax.lax.axis_index("i").astype(dy.dtype)))
    mesh = jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"))
    mapped = jax.shard_map(jax.grad(f), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.raises(cr.RuleError, match=r"differs between the devices.*psum"):
        jax.jit(mapped)(1.0)


def test_a_rule_that_uses_a_tracer_of_a_finished_transform():
    escaped = []
    jax.jit(escaped.append)(1.0)
    f = cr.custom_rule(lambda x: x)
    f.def_rrule(lambda x: (x + escaped[0], lambda dy: dy))
    with pytest.raises(cr.RuleError, match="closes over a value"):
        jax.grad(f)(1.0)
