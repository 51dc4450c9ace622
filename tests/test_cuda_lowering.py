"""Every public operation, and its gradient, lowers for CUDA without a CPU call."""

import jax
import jax.numpy as jnp
import pytest

from chainrax import interp, layers, regularizers

KEY = jax.random.key(0)


def spline(x):
    return interp.interpolate(x[0], [interp.BSpline(3)] * 2 + [interp.NoInterp()])


def transformer(name):
    size = 32 if "_" in name else {"affine": 6, "projective": 8}[name]
    return layers.SpatialTransformer(
        lambda x: x.reshape(2, -1)[:, :size], transform=name
    )


OPERATIONS = {
    "sample": lambda x: interp.sample(x, x),
    "long prefilter": lambda x: interp.sample(jnp.tile(x, (1, 50, 1, 1)), x, 3),
    "grid_sample": lambda x: interp.grid_sample(x, x, "bicubic"),
    "affine_grid": lambda x: interp.affine_grid(x[:, :2, :3, 0], (4, 4)),
    "map_coordinates": lambda x: interp.map_coordinates(x[0, ..., 0], x),
    "interpolate": lambda x: spline(x)(x, x, 0),
    "gradient": lambda x: spline(x).gradient(x, x, 0),
    "hessian": lambda x: spline(x).hessian(x, x, 0),
    "Dense": layers.Dense.init(2, 3, key=KEY),
    "Conv": lambda x: layers.Conv(x[:, :2, :2])(x),
    "MaxPool": layers.MaxPool(2),
    "MeanPool": layers.MeanPool(2),
    **{
        n: transformer(n)
        for n in ("affine", "projective", "thin_plate_spline", "free_form")
    },
    **{n: getattr(regularizers, n) for n in regularizers.__all__ if n != "mask"},
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_cpu_call(name):
    function = jax.jit(jax.value_and_grad(lambda x: (OPERATIONS[name](x) ** 2).sum()))
    text = jax.export.export(function, platforms=["cuda"])(
        jnp.ones((2, 6, 6, 2))
    ).mlir_module()
    assert "custom_call" not in text
    if name == "Conv":
        assert text.count("stablehlo.convolution") == 3
    elif name != "Dense":
        products = [
            line for line in text.splitlines() if "stablehlo.dot_general" in line
        ]
        assert all("HIGHEST" in line for line in products)
