import functools

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from chainrax import interp

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((8, 6, 7, 2), np.float32)
THETA = np.float32(np.eye(2, 3) + 0.1 * RNG.standard_normal((8, 2, 3)))


def step(backend, how="plain"):
    def warp(images, theta):
        coords = 3 + 3 * interp.affine_grid(theta, (5, 4))
        return interp.sample(images, coords, backend=backend)

    if how == "shard_map":
        warp = jax.shard_map(warp, in_specs=jax.P("data"), out_specs=jax.P("data"))
    elif how == "vmap":
        inner = warp
        warp = jax.vmap(lambda image, theta: inner(image[None], theta[None]))
    return jax.jit(jax.value_and_grad(lambda *args: (warp(*args) ** 2).sum(), (0, 1)))


@functools.cache
def on_one_device():
    return step("auto")(IMAGES, THETA)


@pytest.mark.parametrize("how", ["plain", "shard_map", "vmap"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(axis_type, how, backend):
    expected = on_one_device()
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    args = jax.device_put((IMAGES, THETA), NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        compiled = step(backend, how).lower(*args).compile()
        result = compiled(*args)
    assert "all-gather" not in compiled.as_text()
    assert ("chainrax_value" in compiled.as_text()) == (backend == "native")
    chex.assert_trees_all_close(jax.device_get(result), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_second_derivatives_with_one_grid_stay_sharded(axis_type, native):
    grid = np.float32(RNG.uniform(-1, 7, (1, 9, 2)))

    def loss(images, grid):
        warp = jax.vmap(lambda x: interp.sample(x[None], grid, 3, extrapolate="line"))
        return (warp(images) ** 2).sum()

    product = jax.jit(lambda *args: jax.jvp(jax.grad(loss, (0, 1)), args, args)[1])
    expected = product(IMAGES, grid)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    images = jax.device_put(IMAGES, NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        compiled = product.lower(images, grid).compile()
        result = compiled(images, grid)
    assert "all-gather" not in compiled.as_text()
    chex.assert_trees_all_close(jax.device_get(result), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("constant", [0, 1], ids=["values", "points"])
@pytest.mark.parametrize("how", ["shard_map", "explicit"])
def test_splat_with_one_operand_that_all_devices_share(how, constant):
    def density(varying):
        operands = [varying, varying]
        operands[constant] = jax.numpy.full((len(varying), 3, 2), 1.25)
        return interp.splat(*operands, (4, 4))

    def with_gradient(f):
        return jax.jit(lambda x: (f(x), jax.grad(lambda x: (f(x) ** 2).sum())(x)))

    points = np.linspace(0.2, 2.9, 24, dtype=np.float32).reshape(4, 3, 2)
    expected = with_gradient(density)(points)
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    if how == "shard_map":
        density = jax.shard_map(
            density, in_specs=jax.P("data"), out_specs=jax.P("data")
        )
    with jax.set_mesh(mesh):
        found = with_gradient(density)(jax.device_put(points, jax.P("data")))
    chex.assert_trees_all_close(jax.device_get(found), expected, atol=1e-5)


def test_explicit_sharding_needs_no_mesh_context(backend):
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    images = jax.device_put(IMAGES, NamedSharding(mesh, jax.P("data")))
    coords = np.float32(RNG.uniform(0, 5, (8, 3, 2)))
    np.testing.assert_allclose(
        interp.sample(images, coords, backend=backend),
        interp.sample(IMAGES, coords),
        atol=1e-5,
    )


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_export_for_a_cpu_runs_on_the_xla_backend(backend):
    function = step(backend)
    function(IMAGES, THETA)  # What was lowered for this run must not serve the export.
    exported = jax.export.export(function, platforms=["cpu"])(IMAGES, THETA)
    assert "chainrax_value" not in exported.mlir_module()
    with jax.default_device(jax.devices("cpu")[0]):
        results = exported.call(IMAGES, THETA), step("xla")(IMAGES, THETA)
    chex.assert_trees_all_close(*results, rtol=1e-5)


def test_native_is_refused_for_other_devices(native):
    with pytest.raises(ValueError, match="only on CPUs and NVIDIA GPUs"):
        jax.export.export(step("native"), platforms=["tpu"])(IMAGES, THETA)
