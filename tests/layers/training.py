"""A small task, and the check that a model trains on it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from chainrax.layers import (
    Chain,
)
from chainrax.regularizers import l2
from tests.layers.models import dense

X = np.random.default_rng(0).standard_normal((16, 3), np.float32)


def ours():
    return Chain(dense(3, 3, jnp.tanh), lambda x: 2 * x)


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
        return optax.apply_updates(params, updates), state, value

    trained, state = params, jax.jit(optimizer.init)(params)
    losses = []
    for _ in range(41):
        trained, state, value = step(trained, state)
        losses.append(value)
    assert float(losses[-1]) < 0.8 * float(losses[0])
    assert all(
        jax.tree.leaves(
            jax.tree.map(
                lambda a, b: np.any(np.array(a) != np.array(b)), params, trained
            )
        )
    )
