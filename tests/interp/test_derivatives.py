import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax import interp
from tests.interp.cases import COORDS, EXTRAPOLATIONS, IMAGES, gradients


@pytest.mark.parametrize(
    ("degree", "extrapolate"),
    list(zip([2, 3, 1, 3, 2, 1], EXTRAPOLATIONS, strict=True)),
)
def test_both_modes_against_finite_differences(degree, extrapolate, native):
    # test_kernel.py holds the other back end to this one.
    def f(images, coords, fill):
        return interp.sample(images, coords, degree, extrapolate=extrapolate, fill=fill)

    cr.test_rrule(f, IMAGES, COORDS, 0.5)
    cr.test_frule(f, IMAGES, COORDS, 0.5)


def test_second_order():
    f = functools.partial(interp.sample, degree=3, extrapolate="line")
    cr.test_rrule(f, IMAGES, COORDS, order=2)

    def total(coords):
        return (f(IMAGES, coords) ** 2).sum()

    hessians = [
        jax.jit(outer(inner(total)))(COORDS)
        for outer, inner in [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacfwd)]
    ]
    np.testing.assert_allclose(*hessians, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("grid", ["on_cell", "on_grid"])
def test_the_identity_warp_has_the_true_gradient(degree, grid, backend):
    coords = np.float32(np.moveaxis(np.indices((5, 6)), 0, -1)[None])
    plane = coords @ np.float32([[2], [-3]])
    _, slopes = gradients(plane, coords, degree=degree, grid=grid, backend=backend)
    np.testing.assert_allclose(
        slopes, np.broadcast_to([2, -3], coords.shape), atol=1e-4
    )


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_is_one_call(axes, native):
    args = [
        x if axis is None else np.stack([x, x + 0.25, x / 2])
        for x, axis in zip((IMAGES, COORDS), axes, strict=True)
    ]
    mapped = jax.jit(jax.vmap(gradients, axes))
    last = [x if axis is None else x[2] for x, axis in zip(args, axes, strict=True)]
    chex.assert_trees_all_close(
        [g[2] for g in mapped(*args)], list(gradients(*last)), atol=1e-5
    )
    program = mapped.lower(*args).compile().as_text()
    assert program.count('custom_call_target="chainrax_pullback"') == 1
    assert " while(" not in program


def test_mapping_over_points_makes_one_image_gradient(backend):
    def loss(data, points):
        spline = interp.interpolate(data, backend=backend)
        return jax.vmap(spline)(*points).sum()

    args = jnp.ones((100, 100)), jnp.ones((2, 1000))
    memory = jax.jit(jax.grad(loss)).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * args[0].nbytes


def test_sampling_can_be_transposed_in_its_data(backend):
    f = functools.partial(interp.sample, coords=COORDS, backend=backend)
    (transposed,) = jax.linear_transpose(f, IMAGES)(jnp.ones((2, 9, 2)))
    np.testing.assert_allclose(transposed, gradients(IMAGES, COORDS)[0], atol=1e-5)


def test_only_the_data_can_be_transposed():
    images = jnp.ones((1, 3, 3, 1))
    transpose = jax.linear_transpose(
        lambda c: interp.sample(images, c), jnp.ones((1, 1, 2))
    )
    with pytest.raises(NotImplementedError, match="only in its data"):
        transpose(jnp.ones((1, 1, 1)))
