"""Random nestings of transforms around rules, against autodiff of the same program.

A program maps arrays `(x, a, b)` to a new `x`. One seed builds it twice: from functions
with rules, and from plain JAX.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import chainrax as cr

POINT = tuple(np.random.default_rng(0).uniform(0.5, 1, (3, 2)).astype(np.float32))
ARGNUMS = [(0,), (1,), (2,), (0, 2), (0, 1, 2)]


def with_slope(slope, x):
    return lax.stop_gradient(x) + slope * (x - lax.stop_gradient(x))


def thunks(forward):
    f = cr.custom_rule(lambda x, a, b: jnp.sin(a * x) + b**2, forward=forward)

    @f.def_rrule
    def rrule(x, a, b):
        cosine, twice = 2 * jnp.cos(a * x), 4 * b
        return f(x, a, b), lambda d: (
            cr.Thunk(lambda: d * cosine * a),
            cr.Thunk(lambda: d * cosine * x),
            cr.Thunk(lambda: d * twice),
        )

    return f, lambda *args: with_slope(2, f.primal(*args))


def hooks(forward):
    def ours(x, a, b):
        for scale in (a, 1.5):
            x = cr.hook(lambda dx: scale * dx, x)  # noqa: B023
        return x

    return ours, lambda x, a, b: with_slope(1.5 * lax.stop_gradient(a), x)


def closures(forward):
    apply = cr.custom_rule(lambda f, x: f(x), forward=forward)

    @apply.def_rrule
    def rrule(f, x):
        y, pullback = cr.rrule_via_ad(apply.primal, f, x)
        return y, lambda dy: pullback(dy / 2)

    def ours(x, a, b):
        return apply(cr.closure(lambda z: jnp.tanh(z * a - b), x), x)

    return ours, lambda x, a, b: with_slope(0.5, jnp.tanh(x * a - b))


def unused_outputs(forward):
    f = cr.custom_rule(lambda x: (jnp.cos(x), jnp.sqrt(0 * x)), forward=forward)

    @f.def_rrule
    def rrule(x):
        y = f(x)
        slopes = jnp.stack([-jnp.sin(x), 0.5 / y[1]])
        return y, lambda dy: (jnp.stack(dy) * slopes).sum(0)

    return lambda x, a, b: f(x * b)[0], lambda x, a, b: jnp.cos(x * b)


def shared_outputs(forward):
    f = cr.custom_rule(lambda x, a: (jnp.sin(x), x * a), forward=forward)
    f.def_rrule(
        lambda x, a: (f(x, a), lambda dy: (dy[0] * jnp.cos(x) + dy[1] * a, dy[1] * x))
    )
    return lambda x, a, b: sum(f(x, a)), lambda x, a, b: sum(f.primal(x, a))


def jit(f):
    return jax.jit(f)


def checkpoint(f):
    return jax.checkpoint(f)


def scan(f):
    return lambda x, a, b: lax.scan(
        lambda c, b: (f(c, a, b), None), x, jnp.stack([b, b / 2])
    )[0]


def cond(f):
    return lambda x, a, b: lax.cond(a[0] > 0, lambda: f(x, a, b), lambda: x)


def vmap(f):
    return lambda x, a, b: jax.vmap(f, (None, 0, None))(x, jnp.stack([a, -a]), b).sum(0)


RULES = [thunks, hooks, closures, unused_outputs, shared_outputs]
TRANSFORMS = [jit, checkpoint, scan, cond, vmap]


def build(rng, depth, transforms):
    """A program with rules, and its twin without."""
    if depth == 0:
        return rng.choice(RULES)(forward=rng.random() < 0.3)
    transform, inner = rng.choice(transforms), build(rng, depth - 1, transforms)
    after = build(rng, 0, transforms)
    return tuple(
        transform(lambda x, a, b, f=f, g=g: g(f(x, a, b), a, b))
        for f, g in zip(inner, after, strict=True)
    )


def programs(seed, transforms):
    pair = build(random.Random(seed), 2 + seed % 2, transforms)
    ours, twin = (jax.jit(lambda *args, f=f: f(*args).sum()) for f in pair)
    return ours, jax.jit(jax.grad(twin, (0, 1, 2)))(*POINT)


def assert_gradient(found, expected, argnums):
    wanted = tuple(expected[index] for index in argnums)
    chex.assert_trees_all_close(found, wanted, rtol=1e-3, atol=1e-4)


def seeds(quick, every):
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, every)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


@seeds(3, 24)
def test_from_one_thread(seed):
    ours, expected = programs(seed, TRANSFORMS)
    first, second = random.Random(seed).sample(ARGNUMS, 2)
    for argnums in (first, second, first):
        assert_gradient(jax.grad(ours, argnums)(*POINT), expected, argnums)


@seeds(1, 10)
def test_from_several_threads(seed):
    # JAX's own custom_vjp fails if threads differentiate one jitted vmap of it at once.
    ours, expected = programs(100 + seed, TRANSFORMS[:-1])
    ours.trace(*POINT)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda n: jax.grad(ours, n)(*POINT), ARGNUMS[:4]))
    finally:
        sys.setswitchinterval(interval)
    for gradient, argnums in zip(found, ARGNUMS, strict=False):
        assert_gradient(gradient, expected, argnums)
