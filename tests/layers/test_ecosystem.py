"""Training with other libraries. Every parameter must move."""

import sys

import chex
import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

from chainrax.layers import (
    Chain,
    Linen,
    to_nnx,
)
from tests.layers.models import KEY
from tests.layers.training import X, assert_trains, fit, ours

pytestmark = pytest.mark.usefixtures("standard_promotion")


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
        lambda: Linen.init(nn.Dense(3), X, key=KEY),
        lambda: eqx.nn.MLP(3, 3, 8, 1, key=KEY),
    ],
    ids=["linen", "equinox"],
)
def test_their_layers_in_a_chain(make):
    assert_trains(Chain(ours(), make()), lambda m: fit(jax.vmap(m)(X), m))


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
        (lambda: eqx.nn.BatchNorm(3, "batch", mode="batch"), "has state"),
        (lambda: Linen.init(nn.BatchNorm(False), X, key=KEY), "has state"),
        (lambda: nn.Dense(3), "Use layers.Linen"),
    ],
)
def test_what_would_not_train_is_refused(make, message):
    with pytest.raises(TypeError, match=message):
        Chain(make())


def test_a_flax_that_cannot_import_nnx_names_the_fix(monkeypatch):
    monkeypatch.delitem(sys.modules, "chainrax.layers._base.nnx_module", raising=False)
    monkeypatch.delattr(flax, "nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=r"Flax \d.* JAX \d.*--upgrade flax"):
        to_nnx(Chain(jnp.sin))


def test_orbax_checkpoints(tmp_path):
    saved = ours(), optax.adam(0.1).init(ours())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(
            tmp_path / "state", jax.tree.map(jnp.zeros_like, saved)
        )
    chex.assert_trees_all_equal(restored, saved)
