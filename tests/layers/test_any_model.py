"""Seeded random models: what is saved comes back, and `jit` changes nothing."""

import functools
import random

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from chainrax import interp
from chainrax.layers import (
    Chain,
    Dense,
    Dropout,
    Layer,
    Linen,
    Residual,
    constant,
    freeze,
    load,
    save,
)
from tests.layers.models import KEY

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = np.float32([[0.5, -1, 2], [-0.25, 3, 1]])
OPTIONS = {"key": KEY, "mask": np.array([True, False, True])}
run = jax.jit(lambda model: model(X, **OPTIONS))


class Standardize:
    def __init__(self, mean, gain):
        self.mean, self.gain = mean, gain

    def __call__(self, x):
        return self.gain * (x - self.mean)


class Settings:
    def __init__(self, gain):
        self.gain = gain


class Gate(Layer):
    inner: object
    temperature: jax.Array
    settings: Settings = constant()
    mode: str = constant()

    def __call__(self, x, *, key=None, mask=True):
        y = self.inner(x, key=key, mask=mask) * self.temperature * self.settings.gain
        return x + y if self.mode == "add" else x * y


def masked(x, mask=True):
    return jnp.where(mask, x, 0.5)


class Builder:
    """One seed draws the layers and one the arrays. A `slip` changes a constant."""

    def __init__(self, architecture, values, slip=None):
        self.choose = random.Random(architecture).choice
        self.values, self.slip, self.constants = np.random.default_rng(values), slip, 0

    def array(self, *shape):
        return jnp.asarray(self.values.uniform(-1, 1, shape).astype("f4"))

    def constant(self, *options):
        self.constants += 1
        place = self.choose(range(len(options))) + (self.constants - 1 == self.slip)
        return options[place % len(options)]

    def function(self):
        offset, gain = self.array(3), self.constant(0.5, 2.0)
        return self.constant(
            lambda x: gain * jnp.sin(x + offset),
            Standardize(offset, gain),
            functools.partial(lambda x, a, b: jnp.tanh(x * a) - b, a=offset, b=gain),
        )

    def dense(self):
        activation = self.choose([self.function, self.dropout, self.named_function])()
        return Dense(self.array(3, 3), self.array(3), activation)

    def named_function(self):
        return self.constant(jnp.tanh, jax.nn.relu, jnp.sin)

    def dropout(self):
        return Dropout(self.constant(0.25, 0.5))

    def linen(self):
        return Linen(nn.RMSNorm(self.constant(0.1, 1.0)), {"scale": self.array(3)})

    def equinox(self):
        return eqx.nn.Sequential([eqx.nn.Lambda(self.function())])

    def spline(self):
        spec = interp.BSpline(self.constant(1, 2))
        spline = interp.interpolate(self.array(4), spec, extrapolate="flat")
        return spline.scale(
            origin=float(self.array()), trainable=self.choose([0, 1]) > 0
        )

    def gate(self, depth):
        weak = jnp.asarray(self.values.uniform())
        settings, mode = Settings(self.constant(1, 2)), self.constant("add", "times")
        return Gate(self.chain(depth), weak, settings, mode)

    def entry(self, depth):
        kinds = [self.dense, self.function, self.dropout, self.linen, self.equinox]
        nested = [self.chain, self.gate, lambda depth: Residual(self.entry(depth))]
        kinds += [
            self.spline,
            *(functools.partial(f, depth - 1) for f in nested if depth),
        ]
        entry = self.choose(kinds)()
        # What is frozen may differ between two builds.
        return freeze(entry) if self.values.random() < 0.25 else entry

    def chain(self, depth):
        return Chain(masked, self.entry(depth), last=self.entry(depth))

    def model(self):
        return Chain(self.dense(), self.chain(2))


@pytest.mark.parametrize("seed", range(12))
def test_any_model_survives_a_file_or_the_difference_is_named(seed, tmp_path):
    builder, file = Builder(seed, 0), tmp_path / "model"
    save(file, saved := builder.model())
    expected = saved(X, **OPTIONS)
    loaded = load(file, Builder(seed, 1).model())
    np.testing.assert_array_equal(loaded(X, **OPTIONS), expected)
    slip = random.Random(seed).randrange(builder.constants)
    with pytest.raises(ValueError, match=r"model\.layers\[\d\]"):
        load(file, Builder(seed, 1, slip).model())


@pytest.mark.parametrize("seed", range(4))
def test_any_model_gives_the_same_under_jit(seed):
    # The second model has the first one's arrays, and must not get its program.
    for slip in None, seed % 3:
        model = Builder(seed, 0, slip).model()
        np.testing.assert_allclose(run(model), model(X, **OPTIONS), 1e-4, 1e-5)
