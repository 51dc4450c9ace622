"""The zero of an unused output makes no NaN, whatever the pullback does with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import chainrax as cr

# Each maps two cotangents and two slopes to a * s[0] + b * s[1].
WAYS = {
    "stack": lambda a, b, s: (jnp.stack([a, b]) * s).sum(),
    "array": lambda a, b, s: (-jnp.array([a, b]) / (-1 / s)).sum(),
    "concatenate": lambda a, b, s: (s * jnp.concatenate([a[None], b[None]])).sum(),
    "dot": lambda a, b, s: jnp.stack([a, b]) @ s,
    "matrix": lambda a, b, s: (jnp.stack([s, s]) @ jnp.stack([a, b])).mean(),
    "batched dot": lambda a, b, s: jnp.einsum(
        "kib,bij->jbk", jnp.tile(jnp.stack([a, b])[:, None], (4, 1, 3)), tiled(s)
    ).mean(),
    "dot and then scale": lambda a, b, s: (
        (jnp.ones(3) / 3 @ jnp.tile(jnp.stack([a, b]), (3, 1))) * s
    ).sum(),
    "set": lambda a, b, s: (jnp.zeros(2).at[0].set(a).at[1].set(b) * s).sum(),
    "where": lambda a, b, s: (jnp.where(jnp.arange(2) == 0, a, b) * s).sum(),
    "gather": lambda a, b, s: (jnp.stack([b, a])[jnp.array([1, 0])] * s).sum(),
    "stack and unstack": lambda a, b, s: sum(
        part * slope for part, slope in zip(jnp.stack([a, b]), s, strict=True)
    ),
    "sum of stacks": lambda a, b, s: (
        (jnp.stack([a, b]) + jnp.stack([a, b])) * s / 2
    ).sum(),
    "cond": lambda a, b, s: lax.cond(s[0] > 0, lambda: a * s[0] + b * s[1], lambda: a),
    "out of cond": lambda a, b, s: (
        lax.cond(s[0] > 0, lambda: jnp.stack([a, b]), lambda: jnp.stack([b, a])) @ s
    ),
    "scanned": lambda a, b, s: lax.scan(
        lambda c, x: (c + x[0] * x[1], None), 0.0, (jnp.stack([a, b]), s)
    )[0],
    "out of scan": lambda a, b, s: (
        lax.scan(lambda c, x: (c, 2 * x), 0.0, jnp.stack([a, b]))[1] @ s / 2
    ),
    "checkpoint": jax.checkpoint(lambda a, b, s: a * s[0] + b * s[1]),
    "solve": lambda a, b, s: a * s[0] + jnp.linalg.solve(1 / s[1:, None], b[None])[0],
}


def tiled(s):
    return jnp.tile(s[:, None], (3, 1, 5))


def slopes(x):
    return jnp.stack([3.0, 0.5 / jnp.sqrt(x)])


def with_pullback(way):
    f = cr.custom_rule(lambda x: (3 * x, jnp.sqrt(x)))
    f.def_rrule(lambda x: (f(x), lambda dy: way(*dy, slopes(x))))
    return f


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_an_unused_output(way):
    f = with_pullback(way)

    @jax.jit
    def gradients(x):
        return [jax.grad(lambda x, i=i: f(x)[i])(x) for i in (0, 1)]

    np.testing.assert_allclose(gradients(0.0)[0], 3, rtol=1e-6)
    np.testing.assert_allclose(gradients(4.0), [3, 0.25], rtol=1e-6)
    assert not np.isfinite(gradients(0.0)[1])


def test_a_while_loop_and_an_eager_gradient():
    def way(a, b, s):
        def turn(state):
            return state[0] + 1, state[1] + (a * s[0] + b * s[1]) / 2

        return lax.while_loop(lambda state: state[0] < 2, turn, (0, 0.0))[1]

    assert jax.grad(lambda x: with_pullback(way)(x)[0])(0.0) == 3


@pytest.mark.parametrize("name", ["stack", "dot", "cond", "scanned"])
def test_an_frule_with_a_fixed_argument_can_still_be_transposed(name):
    f = cr.custom_rule(lambda x, y: 3 * x + jnp.sqrt(y))
    f.def_frule(lambda p, t: (f(*p), WAYS[name](*t, slopes(p[1]))))
    assert jax.jit(jax.grad(f))(1.0, 0.0) == 3


def test_a_second_derivative_where_the_used_cotangent_is_zero():
    f = with_pullback(lambda a, b, _: WAYS["dot"](a, b, slopes(0.0)))
    assert jax.jit(jax.grad(jax.grad(lambda x: f(x)[0] ** 2)))(0.0) == 18


def test_on_an_explicit_mesh():
    f = cr.custom_rule(lambda x: (3 * x, jnp.sqrt(x)))

    def pullback(dy, x):
        rates = jnp.stack([jnp.full_like(x, 3), 0.5 / jnp.sqrt(x)])
        return jnp.einsum("ib,ib->b", jnp.stack(dy), rates)

    f.def_rrule(lambda x: (f(x), lambda dy: pullback(dy, x)))
    with jax.set_mesh(jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"))):
        x = jax.device_put(jnp.zeros(4), jax.P("i"))
        assert jax.jit(jax.grad(lambda x: f(x)[0].sum()))(x).tolist() == [3] * 4
