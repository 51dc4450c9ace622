"""Dropout, Residual, and the keys that a Chain hands out."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax.layers import (
    Chain,
    Conv,
    Dense,
    Dropout,
    Layer,
    Linen,
    Residual,
    SpatialTransformer,
    constant,
    freeze,
)
from tests.layers.models import KEY

ONES = np.ones(4000, np.float32)
run = jax.jit(lambda model, x, key=None: model(x, key=key))


@pytest.mark.parametrize("rate", [0, 0.25, np.float32(0.75), 1])
def test_dropout_drops_its_rate_and_keeps_the_mean(rate):
    y, pullback = jax.vjp(lambda x: run(Dropout(rate), x, KEY), ONES)
    y = np.array(y)
    assert np.mean(y == 0) == pytest.approx(rate, abs=0.03)
    np.testing.assert_allclose(y[y != 0] * (1 - rate), 1, rtol=1e-6)
    np.testing.assert_allclose(pullback(ONES)[0], y, rtol=1e-6)
    np.testing.assert_array_equal(Dropout(rate)(ONES), ONES)


def test_dropout_keeps_the_dtype_and_takes_either_kind_of_key():
    x = ONES.astype(jnp.bfloat16)
    new, old = (run(Dropout(0.5), x, key) for key in (KEY, jax.random.PRNGKey(0)))
    assert new.dtype == x.dtype
    np.testing.assert_array_equal(new, old)


def test_every_entry_at_every_depth_gets_a_key_of_its_own():
    def take(x, *, key):
        seen.append(key if key is None else str(jax.random.key_data(key)))
        return x

    seen = []
    inner = Chain(take, Residual(Chain(take, take)), freeze(take), strict=True)
    model = Chain(take, jnp.sin, inner, freeze(inner), last=Residual(take))
    for key in KEY, KEY, jax.random.key(1), None:
        model(1.0, key=key)
    assert seen[:10] == seen[10:20]
    assert len(set(seen[10:30])) == 20
    assert seen[30:] == [None] * 10


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqx.nn.Dropout(0.5),
        lambda: freeze(eqx.nn.Dropout(0.5)),
        lambda: Linen.init(nn.Dropout(0.5, deterministic=False), ONES, key=KEY),
    ],
    ids=["equinox", "frozen", "linen"],
)
def test_other_libraries_dropout(make):
    model = Chain(make(), Residual(make()))
    values, counts = np.unique(run(model, ONES, KEY), return_counts=True)
    assert values.tolist() == [0, 2, 6]
    np.testing.assert_allclose(counts / 4000, [0.5, 0.25, 0.25], atol=0.03)


def test_without_a_key_equinoxs_dropout_is_the_identity_too():
    dropout = eqx.nn.Dropout(0.5)
    model = Chain(freeze(dropout), Residual(eqx.nn.Sequential([dropout])))
    np.testing.assert_array_equal(run(model, ONES), 2 * ONES)


def test_a_key_that_is_bound_or_is_the_input_stays():
    def noise(x, key):
        return x + jax.random.normal(key)

    model = Chain(lambda key: key, functools.partial(noise, key=KEY))
    assert model(0.0, key=jax.random.key(1)) == noise(0.0, KEY)


def test_a_transformer_passes_the_key_to_its_localizer():
    shift = Chain(lambda x: jnp.full((1, 6), 0.1), Dropout(1))
    layer = SpatialTransformer(shift, degree=1)
    x = np.eye(4, dtype="f4")[None, ..., None]
    np.testing.assert_allclose(run(Chain(layer), x, KEY), x, atol=1e-5)


def test_dropout_as_an_activation_drops():
    dense = Dense(np.eye(40, dtype="f4"), None, Dropout(0.5))
    conv = Conv(np.ones((1, 1, 1), "f4"), None, Chain(jnp.abs, Dropout(0.5)))
    for layer, x in (dense, ONES[:40]), (conv, ONES[:40, None]):
        assert set(np.unique(run(Chain(layer), x, KEY))) == {0, 2}
        np.testing.assert_array_equal(layer(x), x)


class Masked(Layer):
    def __call__(self, x, *, mask=None):
        return x if mask is None else jnp.where(mask, x, 0)


class LinenMasked(nn.Module):
    def __call__(self, x, *, mask):
        return jnp.where(mask, x, 0)


class EquinoxMasked(eqx.Module):
    select: object = jnp.where

    def __call__(self, x, *, mask):
        return self.select(mask, x, 0)


class Forwards(Layer):
    inner: Layer

    def __call__(self, x, **options):
        return self.inner(x, **options)


MASK = np.array([True, False])


@pytest.mark.parametrize(
    "make",
    [
        Masked,
        lambda: lambda x, mask: jnp.where(mask, x, 0),
        lambda: freeze(Chain(jnp.abs, Masked())),
        lambda: Dense(np.eye(2, dtype="f4"), None, Masked()),
        lambda: Linen.init(LinenMasked(), ONES[:2], key=KEY, mask=MASK),
        EquinoxMasked,
        lambda: Forwards(Chain(Masked())),
    ],
)
def test_a_keyword_reaches_the_layers_that_take_it(make):
    others = jax.nn.relu, Chain(jnp.abs), functools.partial(Masked(), mask=None)
    model = Chain(*others, Residual(make()), Dense(np.eye(2, dtype="f4")))
    assert model(ONES[:2], mask=MASK).tolist() == [2, 1]
    with pytest.raises(TypeError, match="keyword 'maks', which no layer in it takes"):
        model(ONES[:2], mask=MASK, maks=MASK)


def test_a_transformer_passes_a_keyword_to_its_localizer():
    layer = SpatialTransformer(lambda x, shift: jnp.zeros((1, 6)).at[0, 2].set(shift))
    assert layer.displacement(np.ones((1, 1, 1, 1), "f4"), shift=0.5)[..., 0] == 0.5


def test_a_residual_block_and_its_gradient():
    dense = Dense.init(3, 3, jnp.tanh, key=KEY)
    x = np.float32([1, -2, 0.5])
    np.testing.assert_allclose(run(Residual(dense), x), x + dense(x), rtol=1e-6)
    cr.test_rrule(Residual(Chain(dense, Dropout(0.5))), x, kwargs={"key": KEY})


DROP = Dropout(0.5)


def test_dropout_that_is_off_or_has_its_key_needs_none():
    off = Deaf(Chain(eqx.nn.Dropout(0.0), eqx.nn.Dropout(0.5, inference=True)))
    model = Chain(off, functools.partial(DROP, key=KEY))
    np.testing.assert_array_equal(model(ONES, key=KEY), DROP(ONES, key=KEY))


class Deaf(Layer):
    inner: Layer

    def __call__(self, x):
        return self.inner(x)


class DeafToAConstant(Layer):
    activation: object = constant()

    def __call__(self, x):
        return self.activation(x)


class Forgetful(Layer):
    inner: Layer

    def __call__(self, x, key=None):
        return self.inner(x)


class Noise(Layer):
    def __call__(self, x, key=None):
        return x if key is None else x + jax.random.normal(key)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Dropout(1.5), "from 0 to 1, but is 1.5"),
        (lambda: Dropout(float("nan")), "from 0 to 1"),
        (lambda: Dropout(0.5)(ONES, key=0), r"jax.random.key\(seed\)"),
        (
            lambda: Chain(jnp.sin)(ONES, key=KEY[None]),
            "Chain: key must be a random",
        ),
        (
            lambda: Chain(Deaf(Chain(Dropout(0.5))))(ONES, key=KEY),
            r"Deaf at layers\[0\] of Chain holds a Dropout but takes no key",
        ),
        (
            lambda: Chain(Deaf(Chain(eqx.nn.Dropout(0.5))))(ONES, key=KEY),
            "holds a Dropout but takes no key",
        ),
        (
            lambda: Chain(lambda x: 2 * DROP(x))(ONES, key=KEY),
            "holds a Dropout but takes no key",
        ),
        (lambda: Chain(DeafToAConstant(DROP))(ONES, key=KEY), "holds a Dropout"),
        (
            lambda: Chain(Deaf(Dense(ONES, None, DROP)))(ONES, key=KEY),
            "holds a Dropout",
        ),
        (lambda: Chain(Forgetful(DROP))(ONES, key=KEY), "never uses its key"),
        (lambda: Chain(Deaf(Noise()))(ONES, key=KEY), "holds a Noise but takes no key"),
        (
            lambda: Dense(ONES[:, None], None, lambda x: DROP(x))(ONES, key=KEY),
            "at activation of Dense holds a Dropout",
        ),
        (
            lambda: Chain(Masked(), Deaf(Masked()))(ONES[:2], mask=MASK),
            r"Deaf at layers\[1\] of Chain holds a Masked but takes no mask",
        ),
        (
            lambda: Chain(Residual(lambda x: x[:1]))(ONES),
            r"Residual at layers\[0\].*shape \(4000,\), but returned float32\[1\]",
        ),
        (lambda: Residual([jnp.sin])(ONES), "Put several in a Chain"),
        (lambda: Residual(Dense), "Make an instance"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises((TypeError, ValueError), match=message):
        action()
