import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from chainrax.layers import Conv, MaxPool, MeanPool
from tests.layers.models import KEY, normal


def conv(kernel, n_in, n_out, **options):
    def weight_init(key, shape, dtype):
        return normal(*shape) / np.sqrt(np.prod(shape[:-1]), dtype=dtype)

    return Conv.init(kernel, n_in, n_out, key=KEY, weight_init=weight_init, **options)


def derivatives(f, *args):
    """The value, the gradient, a tangent and a Hessian-vector product."""

    def loss(*args):
        return jnp.sin(f(*args)).sum()

    gradient = jax.grad(loss, tuple(range(len(args))))
    return jax.jit(lambda *a: (jax.jvp(f, a, a), jax.jvp(gradient, a, a)))(*args)


@pytest.mark.parametrize(
    ("kernel", "n_in", "options"),
    [
        ((2, 2), 1, {}),
        ((2, 2), 16, {"padding": ((1, 1), (1, 1))}),
        ((2, 2), 5, {}),
        ((2, 2), 5, {"dilation": (2, 1)}),
        ((3, 3), 5, {}),
        ((3, 3), 4, {"stride": 2, "padding": "same"}),
        ((3,), 2, {"dilation": 2, "padding": ((3, 1),)}),
        ((2, 1, 3), 3, {"stride": (1, 2, 3)}),
        ((3, 2), 4, {"groups": 2}),
    ],
)
def test_conv_against_lax(kernel, n_in, options):
    rank = len(kernel)
    layer = conv(kernel, n_in, 6, use_bias=False, **options)
    x = normal(2, *[7] * rank, n_in)

    def reference(weight, x):
        padding = (
            layer.padding.upper() if isinstance(layer.padding, str) else layer.padding
        )
        stride, dilation = (
            np.broadcast_to(v, rank).tolist() for v in (layer.stride, layer.dilation)
        )
        y = lax.conv_general_dilated(
            jnp.moveaxis(x, -1, 1),
            jnp.moveaxis(weight, (-1, -2), (0, 1)),
            stride,
            padding,
            rhs_dilation=dilation,
            feature_group_count=layer.groups,
        )
        return jnp.moveaxis(y, 1, -1)

    ours = derivatives(lambda w, x: layer.replace(weight=w)(x), layer.weight, x)
    chex.assert_trees_all_close(
        ours, derivatives(reference, layer.weight, x), atol=2e-3, rtol=1e-3
    )
    of_nothing = jax.grad(lambda m: m(x[:0]).sum())
    one, many, gradient = jax.jit(lambda m: (m(x[0]), m(x[None])[0, 0], of_nothing(m)))(
        layer
    )
    np.testing.assert_allclose(one, many, atol=1e-5)
    assert not np.any(np.array(gradient.weight))


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [
        ((2, 2), (2, 2), "valid"),
        ((3, 2), (2, 1), "same"),
        ((3,), (3,), "valid"),
        ((2, 2, 2), (2, 2, 2), "same"),
        ((6, 6), (1, 1), "valid"),
    ],
)
def test_pooling_against_lax(window, stride, padding):
    # Rounded, so that ties are common.
    x = np.round(2 * normal(2, *[7] * len(window), 3))

    def reduce(x, start, operation):
        return lax.reduce_window(
            x, start, operation, (1, *window, 1), (1, *stride, 1), padding.upper()
        )

    largest = MaxPool(window, stride=stride, padding=padding)
    chex.assert_trees_all_close(
        derivatives(largest, x),
        derivatives(lambda x: reduce(x, -np.inf, lax.max), x),
        atol=1e-4,
    )

    @jax.jit
    def others(x):
        mean = reduce(x, 0.0, lax.add) / reduce(jnp.ones_like(x), 0.0, lax.add)
        pooled = MeanPool(window, stride=stride, padding=padding)(x)
        return (pooled, mean), (largest(x.astype(int)), largest(x))

    means, maxima = others(x)
    np.testing.assert_allclose(*means, rtol=1e-6)
    np.testing.assert_array_equal(*maxima)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Conv.init(3, 1, 2, key=KEY), "such as \\(3, 3\\)"),
        (lambda: Conv.init((3,), 3, 2, key=KEY, groups=2), "must divide"),
        (lambda: Conv(jnp.ones((2, 2)))(jnp.ones((4, 2))), "1 to 3 kernel axes"),
        (
            lambda: Conv(jnp.ones((2, 3, 1)))(jnp.ones((4, 2))),
            "3 input channels, but got 2",
        ),
        (lambda: Conv(jnp.ones((5, 2, 1)))(jnp.ones((4, 2))), "the window spans"),
        (
            lambda: Conv(jnp.ones((2, 2, 1)), padding="full")(jnp.ones((4, 2))),
            "padding must be",
        ),
        (lambda: MaxPool(2)(jnp.ones((4, 4))), "Add a channel axis"),
        (lambda: MaxPool(2, padding=2)(jnp.ones((4, 4, 1))), "less than the window"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises(ValueError, match=message):
        action()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (conv((3, 3), 3, 4, padding="same"), (4, 5, 5, 3)),
        (conv((2, 2, 2), 2, 4, stride=2), (4, 4, 4, 4, 2)),
        (conv((3,), 6, 2), (4, 2, 5, 6)),
        (conv((3, 3), 8, 8, groups=2), (4, 5, 5, 8)),
        (MaxPool((3, 3), stride=2), (4, 5, 5, 3)),
        (MeanPool((2, 2), padding="same"), (4, 5, 5, 3)),
    ],
)
def test_a_batch_on_an_explicit_mesh(layer, shape):
    gradient = jax.jit(jax.grad(lambda m, x: jnp.sin(m(x)).sum(), (0, 1)))
    x = normal(*shape)
    expected = gradient(layer, x)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        actual = gradient(layer, jax.device_put(x, jax.P("data")))
    chex.assert_trees_all_close(jax.device_get(actual), expected, atol=1e-4)
