"""Layers of one's own, and the slips that are easy to make in one."""

import copy
import dataclasses

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax.layers import Chain, Dense, Layer, SpatialTransformer, constant, freeze

KEY = jax.random.key(0)
X = np.float32([1, -2, 3])
DENSE = Dense.init(3, 3, jax.nn.relu, key=KEY)


class Power(Layer):
    scale: jax.Array
    exponent: int = constant(2)

    def __call__(self, x):
        return self.scale * x**self.exponent


class Residual(Layer):
    inner: object

    def __call__(self, x):
        return x + self.inner(x)


def test_constants_are_not_leaves():
    gradient = jax.jit(jax.grad(lambda m: m(3.0)))(Power(jnp.array(1.0), 3))
    assert (gradient.scale, gradient.exponent) == (27, 3)
    with pytest.raises(TypeError, match=r"Power.exponent is a constant, but .* array"):
        Power(1.0, jnp.array(2))
    with pytest.raises(TypeError, match="is a constant, but was given a Dense"):
        Power(1.0, DENSE)


def test_a_constant_cannot_change_behind_jits_back():
    settings = {"n": [1, 2], "kinds": {"a"}}
    layer = Power(1.0, settings)
    settings["n"].append(3)
    assert layer.exponent == {"n": (1, 2), "kinds": frozenset("a")}


def test_assignment_points_to_replace():
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"replace\(scale=\.\.\."):
        Power(1.0).scale = 2.0


def test_a_deep_copy_has_the_same_structure():
    chex.assert_trees_all_equal(copy.deepcopy(Chain(DENSE)), Chain(DENSE))


def test_a_layer_without_a_call_says_so():
    class Silent(Layer):
        pass

    with pytest.raises(NotImplementedError, match="define __call__"):
        Silent()(X)


def test_a_constructor_that_jax_cannot_call_is_refused():
    with pytest.raises(TypeError, match=r"fields \['weight'\].*classmethod"):

        class Sized(Layer):
            weight: jax.Array

            def __init__(self, size):
                self.weight = jnp.ones(size)


def test_an_inner_layer_that_is_no_field_is_refused():
    with pytest.raises(TypeError, match=r"Outer.inner is a Dense.*not be trained"):

        class Outer(Layer):
            inner = DENSE


def test_an_own_post_init_skips_no_check():
    class Checked(Layer):
        function: object = constant()

        def __post_init__(self):
            assert callable(self.function)

    with pytest.raises(TypeError, match="captures a Dense"):
        Checked(lambda x: DENSE(x))


def test_a_subclass_of_chain_keeps_its_constructor():
    class Tower(Chain):
        pass

    tower = Tower(DENSE, last=jnp.sin)
    assert type(jax.grad(lambda m: m(X).sum())(tower)[:1]) is Tower
    np.testing.assert_array_equal(Chain(tower)(X), jnp.sin(DENSE(X)))


@pytest.mark.parametrize("inner", [jnp.tanh, eqx.nn.MLP(3, 3, 4, 1, key=KEY)])
def test_in_a_chain_an_unmarked_function_is_a_constant(inner, standard_promotion):
    model = Chain(Residual(inner))
    by_model, by_x = jax.jit(jax.grad(lambda m, x: m(x).sum(), (0, 1)))(model, X)
    expected = jax.grad(lambda x: (x + inner(x)).sum())(X)
    np.testing.assert_allclose(by_x, expected, rtol=1e-5)
    assert all(leaf.any() for leaf in jax.tree.leaves(by_model))


class Two(Layer):
    first: object
    second: object


total = jax.jit(lambda model: model(X).sum())
MLP = eqx.nn.MLP(3, 3, 4, 1, key=KEY)


@pytest.mark.parametrize(
    "use",
    [
        lambda a: Chain(a, jnp.tanh, a),
        lambda a: Chain(layers=(Chain(a),) * 2),
        lambda a: Chain(Residual(a), last=Chain(a)),
        lambda a: Chain(a, jnp.tanh).set(1, a),
        lambda a: jax.jit(lambda m: m)(Chain(a, jnp.sin, a, a))[2:],
        lambda a: jax.jit(lambda m: m)(Chain(a, a, a)).set(0, jnp.sin),
        lambda a: Two(a, {"inner": [a]}),
    ],
)
@pytest.mark.parametrize("layer", [DENSE, MLP], ids=["ours", "equinox"])
def test_a_layer_that_stands_twice_is_not_trained(use, layer, standard_promotion):
    with pytest.raises(ValueError, match=r"is tied to .*copy\.deepcopy"):
        jax.grad(total)(use(layer))


def test_also_if_the_model_is_made_under_a_transform():
    model = jax.jit(lambda weight: Chain(*[Dense(2 * weight)] * 2))(DENSE.weight)
    with pytest.raises(ValueError, match=r"layers\[0\] is tied to layers\[1\]"):
        jax.grad(total)(model)


def test_what_no_update_would_untie_may_stand_twice():
    alike = copy.deepcopy(DENSE), Dense(DENSE.weight), freeze(DENSE), freeze(DENSE)
    tied = Chain(DENSE, DENSE)
    np.testing.assert_allclose(total(tied), DENSE(DENSE(X)).sum(), rtol=1e-5)
    untied = tied[1:], tied.set(0, freeze(DENSE)), freeze(tied)
    for model in Chain(DENSE, *alike, *[Chain(jnp.sin)] * 2), *untied:
        jax.eval_shape(jax.grad(total), model)
    expected = jax.grad(lambda d: d(d(X)).sum())(DENSE)

    def twice(dense):
        return Chain(dense, dense)(X).sum()

    for gradient in jax.grad(twice), jax.grad(jax.jit(twice)):
        chex.assert_trees_all_close(gradient(DENSE), expected, rtol=1e-5)


def test_a_python_float_in_a_callable_pytree_is_trained():
    model = Chain(jax.tree_util.Partial(jnp.multiply, 2.0))
    assert jax.tree.leaves(jax.grad(lambda m: m(3.0))(model)) == [3]


@pytest.mark.parametrize(
    "use",
    [
        lambda inner: Chain(Residual(inner)),
        lambda inner: Chain(layers=[inner]),
        lambda inner: Chain(jnp.sin).replace(layers=(inner,))(X),
        lambda inner: SpatialTransformer(inner)(np.ones((1, 2, 2, 3))),
    ],
)
@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (eqx.nn.BatchNorm(3, "batch", mode="batch"), "has state"),
        (nn.Dense(3), "is a Flax Linen module"),
    ],
    ids=["state", "linen"],
)
def test_what_would_not_train_is_refused_wherever_it_stands(use, inner, message):
    with pytest.raises(TypeError, match=message):
        use(inner)
