import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import chainrax as cr
from chainrax.layers import (
    Chain,
    Dense,
    astype,
    flatten,
    freeze,
    frozen_mask,
    unfreeze,
)

KEY = jax.random.key(0)
X = np.ones((5, 3), np.float32)


def build(slope=2.0):
    return Chain(
        Dense.init(3, 4, lambda x: slope * x, key=KEY),
        lambda x: x + 1,
        head=Dense.init(4, 2, key=KEY),
    )


def test_dense_takes_one_example_or_any_batch():
    layer = Dense.init(3, 2, jnp.tanh, key=KEY, bias_init=jax.nn.initializers.ones)
    for shape in [(3,), (5, 3), (2, 5, 3)]:
        x = np.ones(shape, np.float32)
        np.testing.assert_allclose(
            layer(x), np.tanh(x @ np.array(layer.weight) + 1), rtol=1e-5
        )
    assert Dense.init(3, 2, key=KEY, use_bias=False).bias is None


def test_names_indices_slices_and_iteration():
    model = build()
    assert model["head"] is model[-1] is list(model)[2]
    assert ("head" in model, "tail" in model) == (True, False)
    assert (len(model[:"head"]), len(model["head":])) == (2, 1)
    np.testing.assert_array_equal(model[2:](model[:2](X)), jax.jit(model)(X))
    assert "head=Dense(weight=float32[4,2], bias=float32[2]),  # 10 parameters" in repr(
        model
    )
    assert repr(model).endswith("# 26 parameters")


def test_two_builds_have_one_structure_unless_they_differ():
    structures = [jax.tree.structure(build(slope)) for slope in (2.0, 2.0, 3.0)]
    assert structures[0] == structures[1] != structures[2]


def test_frozen_layers_hold_still_under_weight_decay(standard_promotion):
    model = build()
    model = model.set(0, freeze(model[0]))
    gradient = jax.grad(lambda m: m(X).sum())(model)
    assert not gradient[0].layer.weight.any()
    optimizer = optax.chain(
        optax.adamw(0.1), optax.transforms.freeze(frozen_mask(model))
    )
    updates, _ = optimizer.update(gradient, optimizer.init(model), model)
    assert [bool(x.any()) for x in jax.tree.leaves(updates)] == [
        False,
        False,
        True,
        True,
    ]
    assert "16 frozen" in repr(model)
    assert jax.tree.structure(unfreeze(model)) == jax.tree.structure(build())


def test_what_is_read_through_a_frozen_layer_stays_frozen():
    model = freeze(build())
    np.testing.assert_array_equal(model["head"].weight, build()["head"].weight)
    gradient = jax.grad(lambda m: m[0].weight.sum() + m.layers[2].bias.sum())(model)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.float16])
def test_data_takes_the_models_precision(dtype, x64):
    value, gradient = jax.value_and_grad(lambda m: m(X.astype(dtype)).sum())(build())
    assert {x.dtype.name for x in jax.tree.leaves((value, gradient))} == {"float32"}
    assert astype(build(), jnp.float64)(X).dtype == jnp.float64


widening = cr.custom_rule(lambda x: x)
widening.def_rrule(lambda x: (x, lambda dy: dy.astype(jnp.float64)))
stock = jax.custom_vjp(lambda x: x)
stock.defvjp(lambda x: (x, None), lambda _, dy: (dy.astype(jnp.float64),))


@pytest.mark.parametrize(
    ("entry", "x", "message"),
    [
        (jnp.sin, np.float64(X), r"Dense at layers\[0\].*input is float64"),
        (lambda x: x.astype(jnp.float64), X, r"layers\[1\].*output is float64"),
        (widening, X, r"layers\[1\].*strict mode refuses"),
        (stock, X, r"layers\[1\].*gradient of the input is float64"),
    ],
)
def test_a_strict_chain_names_the_layer(entry, x, message, x64):
    model = Chain(Dense.init(3, 2, key=KEY), entry, strict=True)
    with pytest.raises(TypeError, match=message):
        jax.grad(lambda m: m(x).sum())(model)


def test_a_strict_chain_changes_no_derivative():
    def hessian(strict):
        return jax.hessian(lambda x: Chain(build(), jnp.tanh, strict=strict)(x).sum())(
            X[0]
        )

    np.testing.assert_allclose(hessian(True), hessian(False), rtol=1e-5)


HIDDEN = Dense.init(3, 3, key=KEY)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: Chain(jnp.sin, Chain(build()))(X[:, :2]),
            r"layers\[1\]\.layers\[0\]\.layers\[0\].*3 input features, but got 2",
        ),
        (lambda: Chain(lambda x: HIDDEN(x)), "captures a Dense"),
        (lambda: Chain(functools.partial(Dense.__call__, HIDDEN)), "captures a Dense"),
        (lambda: Chain(HIDDEN.__call__), "captures a Dense"),
        (lambda: Chain([HIDDEN]), "Unpack it"),
        (lambda: Chain(Dense), "Make an instance"),
        (lambda: build()["tail"], "no entry 'tail'"),
        (lambda: build()[3], "has 3 entries"),
        (lambda: Dense.init(0, 2, key=KEY), "positive integer"),
        (lambda: Dense.init(3, 2, "relu", key=KEY), "must be a function"),
        (lambda: Dense(jnp.ones((3, 2), int))(X), "no gradient"),
        (lambda: Dense(jnp.ones((3, 2)), jnp.ones(3))(X), "bias must have shape"),
        (lambda: HIDDEN(X + 1j), "imaginary part"),
        (lambda: Chain({"a": HIDDEN}), r"Chain\(\*\*layers\)"),
        (lambda: Chain(3), "cannot be called"),
        (lambda: Chain(strict=HIDDEN), "'strict' is True or False"),
        (lambda: Chain(layers=HIDDEN), "'layers' is reserved"),
        (lambda: build().replace(layers=[HIDDEN]), "1 layers for the 3 names"),
        (lambda: Chain(jnp.linalg.inv)(X), r"Raised by inv at layers\[0\] of Chain"),
        (lambda: Dense(3, 2)(X), "call Dense.init"),
        (lambda: Dense(jnp.ones((2, 3, 2)))(X), "use jax.vmap"),
        (lambda: Dense(jnp.ones((3, 2)), jnp.tanh)(X), "bias must have shape"),
        (lambda: Dense(jnp.ones((3, 2)), None, "relu")(X), "must be a function"),
        (lambda: Dense.init(3, 2, key=0), r"jax.random.key\(seed\)"),
        (lambda: Dense.init(3, 2, key=KEY, bias_init=0.0), "with its parentheses"),
        (lambda: astype(HIDDEN, "single precision"), "must be a float type"),
        (lambda: astype(HIDDEN, jnp.complex64), "must be a real float type"),
        (lambda: astype(HIDDEN, jnp.float64), "64-bit mode"),
        (lambda: flatten(1.0), "batch_axes=0"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises((TypeError, ValueError, LookupError), match=message):
        action()
