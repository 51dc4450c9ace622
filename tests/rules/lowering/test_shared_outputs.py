"""Under vmap, an output that all examples share has its cotangent counted once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr

XS = np.float32([0.5, 2.0, 4.0])


def primal(w, x):
    return w**2, w * x


def with_rule(kind, body=primal):
    f = cr.custom_rule(body, forward=kind == "derived")
    f.def_rrule(
        lambda w, x: (f(w, x), lambda d: (2 * w * d[0] + x * d[1], w * d[1])),
    )
    if kind == "both":
        f.def_frule(lambda primals, tangents: jax.jvp(primal, primals, tangents))
    return f


def mapped(f):
    return jax.vmap(f, (None, 0), (None, 0))


def total(f):
    return lambda w, xs: sum(jnp.sin(part).sum() for part in f(w, xs))


def grad(f):
    return jax.grad(total(f), (0, 1))


def in_scan(f):
    return lambda w, xs: jax.lax.scan(lambda c, _: (c, f(c, xs)), w, length=1)[1]


WAYS = {
    "vmap": lambda f: grad(mapped(f)),
    "jit inside": lambda f: grad(mapped(jax.jit(f))),
    "jit outside": lambda f: grad(jax.jit(mapped(f))),
    "scan": lambda f: grad(in_scan(mapped(f))),
    "two vmaps": lambda f: (
        lambda w, xs: grad(mapped(mapped(f)))(w, jnp.stack([xs, -2 * xs]))
    ),
    "per example": lambda f: jax.vmap(grad(jax.jit(f)), (None, 0)),
    "second order": lambda f: jax.grad(lambda *args: grad(mapped(f))(*args)[0]),
}


def assert_like_autodiff(way, f, xs=XS):
    found, expected = (jax.jit(way(g))(1.5, xs) for g in (f, primal))
    chex.assert_trees_all_close(found, expected, rtol=1e-4)


@pytest.mark.parametrize("kind", ["rrule", "derived"])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_gradient(way, kind):
    assert_like_autodiff(way, with_rule(kind))


@pytest.mark.parametrize("kind", ["derived", "both"])
def test_forward_mode(kind):
    assert_like_autodiff(lambda f: jax.jacfwd(mapped(jax.jit(f))), with_rule(kind))


def test_a_body_that_is_a_loop():
    def body(w, x):
        return jax.lax.fori_loop(0, 1, lambda _, state: primal(*state), (w, x))

    assert_like_autodiff(WAYS["vmap"], with_rule("rrule", body))


def test_a_batch_that_is_divided_among_devices():
    with jax.set_mesh(jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"))):
        xs = jax.device_put(jnp.arange(4.0), jax.P("i"))
        assert_like_autodiff(WAYS["vmap"], with_rule("rrule"), xs)


def test_a_linear_function_can_still_be_transposed():
    f = cr.custom_rule(lambda a, b: (2 * a, a + b), forward=True)
    f.def_rrule(lambda a, b: (f(a, b), lambda d: (2 * d[0] + d[1], d[1])))
    assert jax.jit(jax.linear_transpose(f, 1.0, 1.0))((1.0, 5.0)) == (7, 5)


@pytest.mark.parametrize("way", ["vmap", "jit inside", "jit outside"])
def test_an_argument_that_only_the_pullback_uses(way):
    f = cr.custom_rule(lambda w, x: w**2)
    f.def_rrule(lambda w, x: (w**2, lambda d: (2 * w * d + 0 * x, None)))
    found = jax.jit(WAYS[way](lambda w, x: (f(w, x), w * x)))(1.5, XS)
    chex.assert_trees_all_close(found, jax.jit(WAYS[way](primal))(1.5, XS), rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_hook_on_a_shared_and_a_batched_leaf_runs_for_each_example(wrap):
    def f(w, x):
        return jnp.multiply(*cr.hook(lambda d: (1 / d[0], d[1]), (w, x)))

    slope = jax.grad(wrap(lambda w: jax.vmap(wrap(f), (None, 0))(w, XS).sum()))(1.0)
    assert slope == (1 / XS).sum()


def test_an_empty_batch():
    f = with_rule("rrule")
    assert jax.jit(mapped(f))(3.0, XS[:0])[0] == 9
