"""Flax and Equinox layers, with respect to their parameters and their inputs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from tests.check.real import activations
from tests.check.real.case import Draws, Later, right

draw = Draws(7)


def call(model, *inputs):
    return model(*inputs)


def from_nnx(layer, *sizes, **options):
    return Later(lambda: layer(*sizes, **options, rngs=nnx.Rngs(0)))


def from_equinox(layer, *sizes, **options):
    return Later(lambda: layer(*sizes, **options, key=jax.random.key(0)))


def from_linen(title, module, x, truth=right):
    variables = Later(lambda: module.init(jax.random.key(0), x))
    return truth(title, module.apply, variables, x)


class Block(linen.Module):
    """A transformer block, rematerialised."""

    @linen.compact
    def __call__(self, x):
        x += linen.remat(linen.SelfAttention)(num_heads=2)(linen.LayerNorm()(x))
        return x + linen.Dense(4)(linen.gelu(linen.Dense(6)(linen.RMSNorm()(x))))


class Normalised(linen.Module):
    """The normalisation removes the bias, so its gradient is zero."""

    @linen.compact
    def __call__(self, x):
        return linen.InstanceNorm()(linen.Conv(2, (3,))(x))


def dropped(layer, x):
    return layer(jnp.sin(x), key=jax.random.key(1))


def dropout_in_numpy(layer, x):
    return np.asarray(layer(jnp.ones(x.shape), key=jax.random.key(1))) * np.sin(x)


def attention_in_numpy(layer, x):
    """Flax takes the softmax in float32, whatever it is given."""
    q, k, v = (
        np.tensordot(x, part.kernel.get_value(), 1) + part.bias.get_value()
        for part in (layer.query, layer.key, layer.value)
    )
    heads = activations.attend_in_numpy(q, k, v, is_causal=False)
    return (
        np.tensordot(heads, layer.out.kernel.get_value()) + layer.out.bias.get_value()
    )


class Recurrent(linen.Module):
    @linen.compact
    def __call__(self, x):
        state = jnp.zeros_like(x[:, 0])
        return linen.RNN(linen.LSTMCell(2))(x, initial_carry=(state, state))


CASES = [
    right("nnx.Linear", call, from_nnx(nnx.Linear, 3, 2), draw.normal(4, 3)),
    right("nnx.LayerNorm", call, from_nnx(nnx.LayerNorm, 4), draw.normal(3, 4)),
    right("nnx.GroupNorm", call, from_nnx(nnx.GroupNorm, 4, 2), draw.normal(2, 3, 4)),
    right(
        "nnx.Embed",
        call,
        from_nnx(nnx.Embed, 5, 3),
        np.array([1, 1, 4]),
        reference=lambda layer, ids: layer.embedding.get_value()[ids],
    ),
    right(
        "nnx.ConvTranspose",
        call,
        from_nnx(nnx.ConvTranspose, 2, 2, (3,), 2),
        draw.normal(1, 4, 2),
    ),
    right(
        "nnx.MultiHeadAttention",
        call,
        from_nnx(nnx.MultiHeadAttention, 2, 4, decode=False),
        draw.normal(3, 4),
        reference=attention_in_numpy,
    ),
    right("nnx.GRUCell", call, from_nnx(nnx.GRUCell, 3, 3), *draw.normal(2, 2, 3)),
    from_linen("a Linen transformer block", Block(), draw.normal(3, 4)),
    from_linen("a bias before InstanceNorm", Normalised(), draw.normal(1, 6, 2)),
    from_linen("linen.RNN", Recurrent(), draw.normal(1, 4, 2)),
    right(
        "linen.max_pool", lambda x: linen.max_pool(x, (2, 2)), draw.normal(1, 4, 4, 1)
    ),
    right("eqx.nn.MLP", call, from_equinox(eqx.nn.MLP, 3, 2, 8, 2), draw.normal(3)),
    right(
        "eqx.nn.Conv2d",
        call,
        from_equinox(eqx.nn.Conv2d, 1, 2, 2),
        draw.normal(1, 4, 4),
    ),
    right(
        "eqx.nn.MultiheadAttention, whose dropout rate is a setting",
        call,
        from_equinox(eqx.nn.MultiheadAttention, 2, 4, use_key_bias=True),
        *draw.normal(3, 3, 4),
    ),
    right(
        "eqx.nn.Dropout, whose rate is a setting",
        dropped,
        eqx.nn.Dropout(0.25),
        draw.normal(8),
        reference=dropout_in_numpy,
    ),
    right("eqx.nn.RMSNorm", call, Later(lambda: eqx.nn.RMSNorm(4)), draw.normal(4)),
    right(
        "eqx.nn.RotaryPositionalEmbedding",
        lambda x: eqx.nn.RotaryPositionalEmbedding(4)(x),
        draw.normal(3, 4),
    ),
    right(
        "eqx.nn.WeightNorm",
        call,
        Later(lambda: eqx.nn.WeightNorm(eqx.nn.Linear(3, 2, key=jax.random.key(0)))),
        draw.normal(3),
    ),
]
