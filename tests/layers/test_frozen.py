import jax
import jax.numpy as jnp
import numpy as np
import optax

from chainrax.layers import (
    Chain,
    freeze,
    frozen_mask,
    unfreeze,
)
from tests.layers.models import X, build


def test_frozen_layers_hold_still_under_weight_decay(standard_promotion):
    model = build()
    model = model.set(0, freeze(model[0]))
    gradient = jax.jit(jax.grad(lambda m: m(X).sum()))(model)
    assert not gradient[0].layer.weight.any()
    optimizer = optax.chain(
        optax.adamw(0.1), optax.transforms.freeze(frozen_mask(model))
    )
    updates, _ = jax.jit(lambda g, m: optimizer.update(g, optimizer.init(m), m))(
        gradient, model
    )
    assert [np.array(x).any() for x in jax.tree.leaves(updates)] == [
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
    assert not any(np.array(leaf).any() for leaf in jax.tree.leaves(gradient))


def test_unfreeze_gives_back_what_was_frozen():
    assert unfreeze(freeze(jnp.sin)) is jnp.sin
    assert unfreeze({"f": freeze(jnp.sin)}) == {"f": jnp.sin}
    assert jax.tree.leaves(unfreeze(Chain(freeze(jnp.sin)))) == []
