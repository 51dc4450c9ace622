"""Training with other libraries. Every parameter must move."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from chainrax.layers import Chain, Dense, Linen, freeze, to_nnx
from chainrax.regularizers import l2

KEY = jax.random.key(0)
X = np.random.default_rng(0).standard_normal((16, 3), np.float32)
pytestmark = pytest.mark.usefixtures("standard_promotion")


def ours():
    return Chain(Dense.init(3, 3, jnp.tanh, key=KEY), lambda x: 2 * x)


def fit(prediction, model):
    return jnp.mean((prediction - X[:, ::-1]) ** 2) + 1e-3 * l2(model)


def assert_trains(params, loss, optimizer=None):
    optimizer = optax.with_extra_args_support(optimizer or optax.adam(0.03))

    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=loss
        )
        return optax.apply_updates(params, updates), state

    trained, state = params, optimizer.init(params)
    for _ in range(40):
        trained, state = step(trained, state)
    assert loss(trained) < 0.8 * loss(params)
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), params, trained))
    )


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1, 0.9),
        optax.adafactor(0.1),
        optax.lbfgs(),
        optax.contrib.muon(0.05),
        optax.lamb(0.05),
    ],
)
def test_any_optax_optimizer(optimizer):
    assert_trains(ours(), lambda m: fit(m(X), m), optimizer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nnx.Linear(3, 3, rngs=nnx.Rngs(0)),
        lambda: Linen.init(nn.Dense(3), X, key=KEY),
        lambda: eqx.nn.MLP(3, 3, 8, 1, key=KEY),
    ],
    ids=["nnx", "linen", "equinox"],
)
def test_their_layers_in_a_chain(make):
    assert_trains(Chain(ours(), make()), lambda m: fit(jax.vmap(m)(X), m))


def test_our_layers_in_nnx():
    class Model(nnx.Module):
        def __init__(self):
            self.ours = to_nnx(ours())
            self.head = nnx.Linear(3, 3, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(self.ours(x))

    model = Model()
    optimizer = nnx.Optimizer(model, optax.adam(0.03), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, gradient = nnx.value_and_grad(lambda m: fit(m(X), m))(model)
        optimizer.update(model, gradient)
        return value

    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[-1] < 0.8 * losses[0]
    assert model.ours.layer[0].bias.all()


def test_nnx_holds_a_frozen_layer_still_under_weight_decay():
    model = to_nnx(Chain(freeze(ours()), ours()))
    before = jax.tree.leaves(model.layer)
    optimizer = nnx.Optimizer(model, optax.adamw(0.1, weight_decay=1), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda m: m(X).sum())(model))
    moved = [
        (a != b).any()
        for a, b in zip(before, jax.tree.leaves(model.layer), strict=True)
    ]
    assert moved == [False, False, True, True]


def test_our_layers_in_linen():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3)(self.param("ours", lambda key: ours())(x))

    assert_trains(Model().init(KEY, X), lambda p: fit(Model().apply(p, X), p))


def test_our_layers_in_equinox():
    class Model(eqx.Module):
        ours: Chain
        head: eqx.nn.MLP

    params, static = eqx.partition(
        Model(ours(), eqx.nn.MLP(3, 3, 8, 1, key=KEY)), eqx.is_array
    )

    def loss(params):
        model = eqx.combine(params, static)
        return fit(jax.vmap(model.head)(model.ours(X)), model)

    assert_trains(params, loss)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(0)), "has state"),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "has state"),
        (lambda: eqx.nn.BatchNorm(3, "batch", mode="batch"), "has state"),
        (lambda: Linen.init(nn.BatchNorm(False), X, key=KEY), "has state"),
        (lambda: nn.Dense(3), "Use layers.Linen"),
    ],
)
def test_what_would_not_train_is_refused(make, message):
    with pytest.raises(TypeError, match=message):
        Chain(make())


def test_orbax_checkpoints(tmp_path):
    saved = ours(), optax.adam(0.1).init(ours())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "state", jax.tree.map(jnp.zeros_like, saved)
        )
    chex.assert_trees_all_equal(restored, saved)
