"""Every public operation, and its gradient, lowers for CUDA without a CPU call."""

import jax
import jax.numpy as jnp
import pytest

from chainrax import interp, layers, regularizers
from tests.operations import OPERATIONS

# These compute nothing on a device, or only through others.
NO_OPERATIONS = {
    *("BSpline", "NoInterp", "backend_info", "mask", "Layer", "Linen", "constant"),
    *("Frozen", "freeze", "frozen_mask", "unfreeze", "astype", "flatten"),
    *("SpatialTransformer", "load", "save", "to_nnx"),
}


def test_the_table_has_every_public_operation():
    public = {*interp.__all__, *layers.__all__, *regularizers.__all__}
    assert public - NO_OPERATIONS <= {name.partition(",")[0] for name in OPERATIONS}


@pytest.mark.parametrize("name", OPERATIONS)
def test_no_cpu_call(name):
    function = jax.jit(jax.value_and_grad(lambda x: (OPERATIONS[name](x) ** 2).sum()))
    text = jax.export.export(function, platforms=["cuda"])(
        jnp.ones((2, 6, 6, 2))
    ).mlir_module()
    assert "custom_call" not in text.replace("custom_call @cusparse", "")
    if name == "Conv":
        assert text.count("stablehlo.convolution") == 3
    elif name != "Dense":
        products = [
            line for line in text.splitlines() if "stablehlo.dot_general" in line
        ]
        assert all("HIGHEST" in line for line in products)
