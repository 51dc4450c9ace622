"""A loaded model computes what the saved one did, whatever `like` was made with."""

import argparse
import dataclasses
import functools
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

import chainrax as cr
from chainrax import interp
from chainrax.layers import (
    Chain,
    Conv,
    Dense,
    Dropout,
    Layer,
    Linen,
    MaxPool,
    MeanPool,
    Residual,
    SpatialTransformer,
    constant,
    freeze,
    load,
    save,
)
from tests.layers.models import KEY

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = np.float32([[1, -2, 3]])
EYE = np.eye(3, dtype="f4")


@pytest.fixture
def round_trip(tmp_path):
    def run(saved, like, **options):
        save(tmp_path / "model", saved)
        return load(tmp_path / "model", like, **options)

    return run


def behind_weights(*entries):
    return Chain(Dense(EYE), *entries)


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        return x + self.by


class Slotted:
    __slots__ = ("by",)
    __init__, __call__, apply = Shift.__init__, Shift.__call__, Shift.apply


class Cached(Shift):
    @functools.cached_property
    def doubled(self):
        return 2 * self.by

    def apply(self, x):
        return x + self.doubled


class Configured(Layer):
    settings: object = constant()

    def __call__(self, x):
        return x + self.settings.by


class Activated(eqx.Module):
    activation: object = eqx.field(static=True)

    def __call__(self, x):
        return self.activation(x)


def through_a_helper(by):
    def helper(x):
        return x + by

    return lambda x: helper(x)


def through_a_spline(by):
    spline = interp.interpolate(by, interp.BSpline(1))
    return lambda x: x + spline(0.5)


HOLDERS = {
    "object": Shift,
    "slots": Slotted,
    "cached property": Cached,
    "method": lambda by: Shift(by).apply,
    "closure": lambda by: lambda x: x + by,
    "helper": through_a_helper,
    "default": lambda by: lambda x, by=by: x + by,
    "partial": lambda by: functools.partial(jnp.add, by),
    "containers": lambda by: functools.partial(
        lambda x, s: x + s["a"][0], s={"a": [by]}
    ),
    "activation": lambda by: Residual(freeze(Dense(EYE, None, Shift(by)))),
    "constant": lambda by: Configured(Settings(by)),
    "namespace": lambda by: Configured(types.SimpleNamespace(by=by)),
    "static field": lambda by: Activated(lambda x: x + by),
    "spline": through_a_spline,
}


class Settings:
    def __init__(self, by, **others):
        vars(self).update(others, by=by)


@pytest.mark.parametrize("name", HOLDERS)
def test_an_array_outside_the_leaves_comes_back(name, round_trip):
    saved, like = (behind_weights(HOLDERS[name](jnp.asarray(k * X[0]))) for k in (5, 1))
    expected, before = saved(X), like(X)
    loaded = round_trip(saved, like)
    np.testing.assert_array_equal(jax.jit(lambda model: model(X))(loaded), expected)
    np.testing.assert_array_equal(like(X), before)
    kept = round_trip(saved, like, check_constants=False)
    np.testing.assert_array_equal(kept(X), before)


def test_so_it_does_through_eval_shape_and_with_an_optimizer(round_trip):
    def build(seed):
        key = jax.random.key(seed)
        mask = jax.random.uniform(key, (3,))
        model = behind_weights(lambda x: x * mask * jax.random.uniform(key))
        return model, optax.adam(0.1).init(model)

    model, state = round_trip(build(1), jax.eval_shape(lambda: build(2)))
    np.testing.assert_array_equal(model(X), build(1)[0](X))
    assert jax.tree.structure(state[0].mu) == jax.tree.structure(model)


MEAN = np.float32([1, 2, 3])


def test_a_global_array_is_compared_up_to_rounding(tmp_path, monkeypatch):
    save(file := tmp_path / "model", model := behind_weights(lambda x: x - MEAN))
    monkeypatch.setitem(globals(), "MEAN", np.nextafter(MEAN, np.float32(9)))
    np.testing.assert_allclose(load(file, model)(X), X - MEAN)
    monkeypatch.setitem(globals(), "MEAN", MEAN + np.float32([0, 0, 0.01]))
    with pytest.raises(ValueError, match=r"layers\[1\]\.MEAN has other values"):
        load(file, model)


class Adds(Layer):
    inner: object = None

    def __call__(self, x):
        return x + 2


class Multiplies(Layer):
    inner: object = None

    def __call__(self, x):
        return x * 2


class AddsToo(Layer):
    inner: object = None

    def __call__(self, y):
        return y + 2


def clip_at(limit):
    return lambda x: jnp.minimum(x, limit)


KERNEL = np.ones((2, 2, 1, 1), "f4")
DIFFERENT = {
    "activation": (Dense(EYE, None, jnp.tanh), Dense(EYE), r"\.activation is .* tanh"),
    "code": (lambda x: x + 1, lambda x: x - 1, ", the function <lambda>, is not"),
    "slightly": (jax.nn.gelu, functools.partial(jax.nn.gelu, approximate=False), " "),
    "for large inputs": (jax.nn.relu, jax.nn.relu6, " is the function relu"),
    "beyond the probe": (clip_at(1000), clip_at(2000), r"\.limit is 1000 .* 2000"),
    "literal": (lambda x: x.clip(max=1000), lambda x: x.clip(max=2000), ", the func"),
    "odd shape": (lambda x: x.reshape(7, 5), lambda x: x.reshape(5, 7), ", the func"),
    "odd shape and code": (lambda x: x.reshape(7, 5), lambda x: -x.reshape(7, 5), ","),
    "library's wrapper": (jax.vmap(jnp.sum), jax.vmap(jnp.sum, 1), " gives other"),
    "jitted": (jax.jit(clip_at(1000)), jax.jit(clip_at(2000)), r".*limit is 1000"),
    "attribute": (Shift(1.0), Shift(2.0), r"\.by is 1\.0"),
    "shape": (Shift(X), Shift(X[0]), r"\.by is an array of shape \(1, 3\)"),
    "settings": (Configured(Settings(1)), Configured(Settings(2)), r"\.settings\.by"),
    "rate": (Dropout(0.1), Dropout(0.2), r"\.rate is 0\.1"),
    "stride": (Conv(KERNEL), Conv(KERNEL, stride=(1, 2)), r"\.stride is 1"),
    "our class": (MaxPool(2), MeanPool(2), " is a MaxPool"),
    "own class": (Adds(EYE), Multiplies(EYE), " is a Adds"),
    "no entry": (Chain(jnp.sin), Chain(jnp.sin, jnp.sin), r"\.layers is of length 1"),
    "none": (Adds(jnp.sin), Adds(), r"\.inner is the function sin .* None"),
    "equinox": (eqx.nn.Dropout(0.1), eqx.nn.Dropout(0.2), r".*\.p is 0\.1"),
    "linen": (
        Linen(nn.RMSNorm(1e-6), {}),
        Linen(nn.RMSNorm(1e-5), {}),
        r"\.module\.epsilon",
    ),
    "warp": (
        SpatialTransformer(jnp.sin),
        SpatialTransformer(jnp.sin, transform="projective"),
        r"\.transform is a Affine",
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_the_part_that_differs_is_named(name, round_trip):
    *pair, message = DIFFERENT[name]
    with pytest.raises(ValueError, match=rf"model\.layers\[1\]{message}"):
        round_trip(*map(behind_weights, pair))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Node:
    weight: object
    mode: str

    def tree_flatten(self):
        return (self.weight,), self.mode

    @classmethod
    def tree_unflatten(cls, mode, leaves):
        return cls(*leaves, mode)


def test_the_static_data_of_any_pytree_is_compared(round_trip):
    assert round_trip(Node(2.0, "max"), Node(1.0, "max")).weight == 2
    with pytest.raises(ValueError, match="is 'max' in the file, but 'mean'"):
        round_trip(Node(2.0, "max"), Node(1.0, "mean"))


def test_a_model_needs_no_leaves(round_trip):
    assert round_trip(Chain(Shift(X)), Chain(Shift(0 * X)))(0).tolist() == X.tolist()


def test_a_key_of_another_generator_is_refused(round_trip):
    with pytest.raises(ValueError, match=r"model\.dtype is 'key<rbg>'"):
        round_trip(*(jax.random.key(0, impl=impl) for impl in ("rbg", "unsafe_rbg")))


def softplus(x):
    return jnp.log(1 + jnp.exp(x))


def reads(config):
    return lambda x: x * config["scale"]


def logs_to(seen):
    def tap(x):
        seen.append(x)
        return x

    return tap


@dataclasses.dataclass
class Counting:
    calls: int

    def __call__(self, x):
        self.calls += 1
        return x


def with_rule():
    f = cr.custom_rule(lambda x: jnp.tanh(x))
    f.def_rrule(lambda x: (f(x), lambda dy: dy))
    return f


ALIKE = {
    "rewritten": (lambda x: 2 * x, lambda y: y + y),
    "from the library": (softplus, jax.nn.softplus),
    "spelt out": (jax.nn.silu, lambda x: x / (1 + jnp.exp(-x))),
    "an object now": (lambda x: x + 1, Shift(1)),
    "with a rule": (jnp.tanh, with_rule()),
    "renamed variable": (lambda x: x.reshape(7, 5), lambda y: y.reshape(7, 5)),
    "renamed class": (Adds(EYE), AddsToo(EYE)),
    "unread key": (reads({"scale": 2, "run": "a"}), reads({"scale": 2, "run": "b"})),
    "unread attribute": (
        Configured(Settings(1, resume=False)),
        Configured(argparse.Namespace(by=1, resume=True)),
    ),
    "log": (logs_to([X, X]), logs_to([])),
    "counter": (Counting(7), Counting(0)),
    "sizes": (MaxPool(2), MaxPool((2, 2), stride=2, padding=0)),
    "names": (Chain(a=jnp.sin, strict=True), freeze(Chain(b=jnp.sin))),
    "back end": (
        SpatialTransformer(jnp.sin),
        SpatialTransformer(jnp.sin, transform="affine", backend="xla"),
    ),
    "initializer": (
        Linen(nn.Dense(3), {}),
        Linen(nn.Dense(3, kernel_init=nn.initializers.zeros, name="head"), {}),
    ),
}


@pytest.mark.parametrize("name", ALIKE)
def test_what_computes_the_same_loads(name, round_trip):
    saved, like = ALIKE[name]
    loaded = round_trip(Chain(Dense(2 * EYE), saved), behind_weights(like))
    np.testing.assert_array_equal(loaded[0].weight, 2 * EYE)


def test_training_resumes_with_another_learning_rate(round_trip):
    class State(train_state.TrainState):
        pass

    def build(rate):
        tx = optax.adam(optax.linear_schedule(rate, 0, 9))
        return State.create(apply_fn=nn.Dense(3).apply, params={"w": rate * EYE}, tx=tx)

    assert round_trip(build(2), build(1)).params["w"].max() == 2


def announced(function):
    @functools.wraps(function)
    def call(*args):
        print("called")
        return function(*args)

    return call


class Announced(Layer):
    @announced
    def __call__(self, x):
        return x


class Announcer:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, x):
        print("called")
        return self.__wrapped__(x)


def test_a_function_with_an_effect_is_never_called(round_trip, capsys):
    seen, counter, generator = [], Counting(0), np.random.default_rng(0)
    model = behind_weights(
        logs_to(seen),
        counter,
        Announced(),
        Announcer(softplus),
        jax.checkpoint(announced(softplus)),
        lambda x: print(x),
        lambda x: jax.debug.print("{}", x),
        lambda x: x + generator.normal(),
        lambda x: x + np.random.normal(),
    )
    before = np.random.get_state()[2]
    round_trip(both := (model, print), both)
    assert (seen, counter.calls, capsys.readouterr().out) == ([], 0, "")
    assert generator.normal() == np.random.default_rng(0).normal()
    assert np.random.get_state()[2] == before


def test_a_string_that_a_function_reads_is_not_written_down(tmp_path):
    token = "a secret"
    save(file := tmp_path / "model", behind_weights(lambda x: x + len(token)))
    assert token.encode() not in file.read_bytes()


def test_an_equinox_model_outside_a_chain(round_trip):
    def build(activation):
        return eqx.nn.MLP(3, 1, 2, 1, activation, key=KEY)

    assert round_trip(build(jnp.tanh), build(jax.lax.tanh)).activation is jax.lax.tanh
    with pytest.raises(ValueError, match=r"model\.activation is the function tanh"):
        round_trip(build(jnp.tanh), build(jnp.sin))
