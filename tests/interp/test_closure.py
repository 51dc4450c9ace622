"""Every derivative of the sampler is again a gather or a scatter."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax import interp
from chainrax.interp import BSpline
from chainrax.interp._core.evaluate import derivatives, sample_coefficients
from chainrax.interp._core.pipeline import make_pipeline

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((2, 6, 7, 2))
COORDS = RNG.uniform(-3, 9, (2, 5, 2))
VALUES = RNG.standard_normal((2, 5, 2))


def b_spline(degree, x):
    """By the recurrence of Cox and de Boor, for autodiff to go through."""
    parts = [1.0 * (jnp.floor(x + (degree + 1) / 2) == k) for k in range(degree + 1)]
    for n in range(1, degree + 1):
        u = [x + (degree + 1) / 2 - k for k in range(len(parts) - 1)]
        pairs = zip(u, itertools.pairwise(parts), strict=True)
        parts = [(v * a + (n + 1 - v) * b) / n for v, (a, b) in pairs]
    return parts[0]


def mirrored(degrees, images, coords):
    """Sampling as two dense products, with coefficients that are mirrored for ever."""

    def matrix(axis):
        size, index = images.shape[1 + axis], np.arange(-8, 15)
        source = np.pad(np.arange(size), (8, 15 - size), "reflect")
        x = coords[..., axis, None] - index
        return b_spline(degrees[axis], x) @ np.eye(size)[source]

    return jnp.einsum("npy,npx,nyxc->npc", matrix(0), matrix(1), images)


def forward(f):
    return lambda *args: jax.jvp(f, args, jax.tree.map(jnp.cos, args))[1]


def reverse(f):
    return jax.grad(
        lambda *args: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*args))), (0, 1)
    )


@pytest.mark.parametrize(
    ("degrees", "modes"),
    [
        ((3, 3), (reverse, forward)),
        ((2, 0), (reverse, reverse)),
        ((1, 5), (forward, reverse)),
        pytest.param((3, 0), (forward, reverse, reverse), marks=pytest.mark.slow),
    ],
)
def test_any_order_matches_autodiff(degrees, modes, backend, x64, standard_promotion):
    def ours(images, coords):
        options = {"boundary": "reflect", "grid": "on_grid", "extrapolate": "reflect"}
        return interp.sample(
            images, coords, degrees, prefilter=False, backend=backend, **options
        )

    functions = [ours, functools.partial(mirrored, degrees)]
    for mode in modes:
        functions = list(map(mode, functions))
    results = [jax.jit(f)(IMAGES, COORDS) for f in functions]
    chex.assert_trees_all_close(*results, rtol=1e-9, atol=1e-9)


def transposed(coords, values, **options):
    f = functools.partial(interp.sample, coords=coords, **options)
    return jax.linear_transpose(f, IMAGES)(values)[0]


def test_the_transpose_has_both_derivatives(backend, x64):
    f = functools.partial(transposed, degree=3, extrapolate="flat", backend=backend)
    cr.test_rrule(f, COORDS, VALUES)
    if backend == "native":
        cr.test_frule(f, COORDS, VALUES)


def test_transposing_the_pullback_gives_the_pushforward(backend, x64):
    def f(images, coords, fill):
        return interp.sample(images, coords, 3, fill=fill, backend=backend)

    args, changes = (IMAGES, COORDS, 0.5), (np.cos(IMAGES), np.cos(COORDS), 2.0)
    y, pullback = jax.vjp(f, *args)
    (found,) = jax.linear_transpose(pullback, y)(changes)
    ahead, behind = (
        f(*(x + step * dx for x, dx in zip(args, changes, strict=True)))
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(found, (ahead - behind) / 2e-6, atol=1e-7)


def test_a_derived_frule_may_contain_the_sampler():
    f = cr.custom_rule(lambda x: interp.sample(x, COORDS, 1), forward=True)
    f.def_rrule(lambda x: jax.vjp(f.primal, x))
    images = jnp.asarray(IMAGES)
    np.testing.assert_allclose(
        jax.jvp(f, (images,), (images,))[1], f(images), atol=1e-5
    )


@pytest.mark.parametrize(
    ("degree", "extrapolate"), [(0, "fill"), (3, "line"), (5, "flat")]
)
def test_native_means_the_kernel_for_every_derivative(degree, extrapolate, native):
    f = functools.partial(
        interp.sample, degree=degree, extrapolate=extrapolate, backend="native"
    )
    program = jax.jit(forward(reverse(forward(f)))).lower(IMAGES, COORDS).as_text()
    assert "chainrax_pullback" in program
    for operation in ("gather", "scatter", "dot_general"):
        assert f"stablehlo.{operation}" not in program


def plan_of(extrapolations, backend):
    splines, sizes = [BSpline(3), BSpline(2)], IMAGES.shape[1:3]
    options = {"filtered": False, "backend": backend}
    return make_pipeline("test", splines, sizes, extrapolations, **options).plan


@pytest.mark.parametrize(
    ("extrapolations", "channels"), [(("reflect", "fill"), 1), (("line", "line"), 2)]
)
def test_derivatives_of_a_given_order(extrapolations, channels, backend, x64):
    data, plan = IMAGES[0, ..., :channels], plan_of(extrapolations, backend)

    def f(point):
        return sample_coefficients(data, point, jnp.zeros(()), plan=plan, batch=0)

    def by_autodiff(point):
        first, second = jax.jacfwd(f)(point), jax.jacfwd(jax.jacfwd(f))(point)
        return jnp.concatenate([first, second.reshape(-1, 4), 0 * first[:, :1]], -1)

    orders = [(1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2), (0, 3)]
    points = COORDS.reshape(-1, 2)
    np.testing.assert_allclose(
        jax.jit(lambda x: derivatives(data, x, orders, plan=plan, batch=0))(points),
        jax.jit(jax.vmap(by_autodiff))(points),
        atol=1e-12,
    )


def test_one_grid_serves_a_batch_with_a_fill_for_each_channel(backend, x64):
    plan, fill = plan_of(("fill", "fill"), backend), np.array([2.0, -3.0])

    def shared(images, coords, fill):
        return sample_coefficients(images, coords, fill, plan=plan, batch=1)

    def copied(images, coords, fill):
        return shared(images, jnp.tile(coords, (2, 1, 1)), fill)

    args = IMAGES, COORDS[:1], fill
    assert (np.asarray(shared(*args)) == fill[None, None]).all(-1).any()
    results = [jax.jit(forward(reverse(f)))(*args) for f in (shared, copied)]
    chex.assert_trees_all_close(*results, atol=1e-12)
    if backend == "native":
        many = np.zeros((2, 6, 7, 2)), np.zeros((1, 1000, 2)), fill
        memory = jax.jit(shared).lower(*many).compile().memory_analysis()
        assert memory.temp_size_in_bytes < many[1].nbytes
