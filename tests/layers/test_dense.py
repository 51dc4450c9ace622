import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax.layers import (
    Dense,
    flatten,
)
from tests.layers.models import KEY, X


def test_dense_takes_one_example_or_any_batch():
    layer = Dense.init(3, 2, jnp.tanh, key=KEY, bias_init=jax.nn.initializers.ones)
    for shape in [(3,), (5, 3), (2, 5, 3)]:
        x = np.ones(shape, np.float32)
        np.testing.assert_allclose(
            layer(x), np.tanh(x @ np.array(layer.weight) + 1), rtol=1e-5
        )
    assert Dense.init(3, 2, key=KEY, use_bias=False).bias is None


HIDDEN = Dense.init(3, 3, key=KEY)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Dense.init(0, 2, key=KEY), "positive integer"),
        (lambda: Dense.init(3, 2, "relu", key=KEY), "must be a function"),
        (lambda: Dense(jnp.ones((3, 2), int))(X), "no gradient"),
        (lambda: Dense(jnp.ones((3, 2)), jnp.ones(3))(X), "bias must have shape"),
        (lambda: HIDDEN(X + 1j), "imaginary part"),
        (lambda: Dense(3, 2)(X), "call Dense.init"),
        (lambda: Dense(jnp.ones((2, 3, 2)))(X), "use jax.vmap"),
        (lambda: Dense(jnp.ones((3, 2)), jnp.tanh)(X), "bias must have shape"),
        (lambda: Dense(jnp.ones((3, 2)), None, "relu")(X), "must be a function"),
        (lambda: Dense.init(3, 2, key=0), r"jax.random.key\(seed\)"),
        (lambda: Dense.init(3, 2, key=KEY, bias_init=0.0), "with its parentheses"),
        (lambda: flatten(1.0), "batch_axes=0"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises((TypeError, ValueError, LookupError), match=message):
        action()
