"""The linear primitive alone, against autodiff of the matrix product that it wraps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax.rules._lowering.linear_primitive import LinearMap

A, B = np.random.default_rng(0).normal(size=(2, 4, 2, 3)).astype(np.float32)
V = B[:, 0]
OUT = (jax.typeof(np.zeros(2, np.float32)),)


def push(residuals, tangents):
    return [jnp.sin(residuals[0]) @ tangents[0]]


def pull(residuals, cotangents):
    return [cotangents[0] @ jnp.sin(residuals[0])]


def wrapped(a, v):
    return LinearMap("product", push, pull, 1, OUT)(a, v)[0]


def transposed(f):
    return lambda a, v: jax.linear_transpose(lambda v: f(a, v), v)(f(a, v))


def mapped(axes):
    def run(f):
        pairs = zip((A, V), axes, strict=True)
        args = [x[0] if i is None else np.moveaxis(x, 0, i) for x, i in pairs]
        return jax.vmap(f, axes)(*args), transposed(jax.vmap(f, axes))(*args)

    return run


USES = {
    "value": lambda f: f(A[0], V[0]),
    "jit": lambda f: jax.jit(f)(A[0], V[0]),
    "transpose": lambda f: transposed(f)(A[0], V[0]),
    "jvp": lambda f: jax.jvp(f, (A[0], V[0]), (B[0], V[1])),
    "by the residual": lambda f: jax.jacrev(f, 0)(A[0], V[0]),
    "by the tangent": lambda f: jax.jacrev(f, 1)(A[0], V[0]),
    "vmap of both": mapped((0, 1)),
    "vmap of the residual": mapped((2, None)),
    "vmap of the tangent": mapped((None, 0)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_acts_as_the_map_that_it_wraps(use):
    expected = use(lambda a, v: jnp.sin(a) @ v)
    chex.assert_trees_all_close(use(wrapped), expected, rtol=1e-5, atol=1e-6)


def test_transposing_runs_the_pullback_as_written_and_never_pushes():
    seen = []

    def clip(residuals, cotangents):
        seen.append(cotangents[1])
        return [jnp.clip(cotangents[0], -1, 1)]

    linear = LinearMap("clip", None, clip, 0, OUT * 2)
    x = jnp.array([5.0, 0.5])
    (result,) = jax.linear_transpose(lambda v: linear(v)[0], x)(x)
    assert (result.tolist(), seen) == ([1, 0.5], [None])
