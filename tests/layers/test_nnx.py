"""All that needs `flax.nnx`, which may not import on the very newest JAX."""

import copy
import functools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from chainrax import regularizers as reg
from chainrax.layers import (
    Chain,
    Dense,
    Dropout,
    Layer,
    Residual,
    SpatialTransformer,
    astype,
    freeze,
    frozen_mask,
    load,
    save,
    to_nnx,
)
from tests.layers.models import KEY
from tests.layers.training import X, assert_trains, fit, ours

pytestmark = pytest.mark.usefixtures("standard_promotion")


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
    assert np.all(model.ours.layer[0].bias != ours()[0].bias)


def test_nnx_holds_a_frozen_layer_still_under_weight_decay():
    linear = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
    model = to_nnx(Chain(freeze(ours()), freeze(linear), ours(), copy.deepcopy(linear)))
    before = jax.tree.leaves(model.layer)
    optimizer = nnx.Optimizer(model, optax.adamw(0.1, weight_decay=1), wrt=nnx.Param)
    gradient = nnx.grad(lambda m: m(X).sum())
    nnx.jit(lambda m, o: o.update(m, gradient(m)))(model, optimizer)
    moved = [
        (a != b).any()
        for a, b in zip(before, jax.tree.leaves(model.layer), strict=True)
    ]
    assert moved == [False] * 3 + [True] * 3


class Pair(nnx.Module):
    def __init__(self, a, b):
        self.a, self.b = a, b

    def __call__(self, x):
        return self.b(self.a(x))


@pytest.mark.parametrize(
    "use",
    [
        lambda a, b: Chain(Pair(a, b)),
        lambda a, b: Chain(Pair(a, a)),
        lambda a, b: Chain(a, head=Chain(b)),
        lambda a, b: Chain(layers=[freeze(a), b]),
        lambda a, b: Chain(a, jnp.sin).set(1, b),
        lambda a, b: Residual(Pair(a, b)),
        lambda a, b: Holder({"a": a, "b": [b]}),
        lambda a, b: SpatialTransformer(Pair(a, b)),
    ],
)
def test_tied_nnx_weights_are_refused_unless_frozen(use):
    a, b = (nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0)) for _ in "ab")
    b.kernel = a.kernel
    with pytest.raises(ValueError, match=r"\.kernel is tied to .*\.kernel"):
        use(a, b)
    assert len(Chain(freeze(Pair(a, b)), freeze(a))) == 2


@pytest.mark.parametrize("hold", [Pair, nnx.Sequential])
def test_a_function_inside_a_module_is_compared_by_what_it_reads(hold):
    settings, run = {}, jax.jit(lambda model: model(X))
    linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))

    def scale(x):
        return x * settings["scale"]

    module = hold(linear, scale)
    for settings["scale"] in 2.0, 3.0:
        model = Chain(module)
        np.testing.assert_allclose(run(model), module(X), rtol=1e-5)
    assert jax.tree.structure(Chain(module)) == jax.tree.structure(model)
    linear.bias[...] += 1
    np.testing.assert_allclose(run(model), module(X), rtol=1e-5)
    assert Chain(linear)[0] is linear


def test_an_nnx_layer_in_a_chain():
    linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    assert_trains(Chain(ours(), linear), lambda m: fit(jax.vmap(m)(X), m))


class Holder(Layer):
    inner: object

    def __call__(self, x):
        return jax.tree.leaves(self.inner, callable)[0](x)

    def encode(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    "use",
    [
        Chain,
        Residual,
        freeze,
        lambda inner: Chain(Holder(inner)),
        lambda inner: jax.jit(lambda m: m(X))(Holder(inner)),
        lambda inner: jax.jit(lambda m: m.encode(X))(Holder(inner)),
        lambda inner: jax.jit(lambda m: m(X))(Holder(Holder({"a": [inner]}))),
        lambda inner: Chain(layers=[inner]),
        lambda inner: Chain(jnp.sin).replace(layers=(inner,))(X),
        lambda inner: SpatialTransformer(inner)(np.ones((1, 2, 2, 3))),
    ],
)
def test_state_is_refused_wherever_it_stands(use):
    rngs = nnx.Rngs(0)
    for module in nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs):
        with pytest.raises(TypeError, match="has state"):
            use(module)


def evaluating_norm():
    norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
    norm(X + 4)
    norm.eval()
    return norm


@pytest.mark.parametrize(
    "use",
    [
        lambda norm: freeze(norm),
        lambda norm: freeze(Chain(norm)),
        lambda norm: freeze(Holder(norm)),
        lambda norm: Holder(freeze(norm)),
    ],
)
def test_a_frozen_norm_in_evaluation_mode_is_held_still(use):
    norm = evaluating_norm()
    model = Chain(Dense(jnp.eye(3)), use(norm))
    value, gradient = jax.value_and_grad(jax.jit(lambda m: m(X).sum()))(model)
    np.testing.assert_allclose(value, norm(X).sum(), rtol=1e-5)
    assert [bool(x.any()) for x in jax.tree.leaves(gradient)] == [True] + [False] * 4
    norm.train()
    with pytest.raises(TypeError, match="has state"):
        model(X)


@pytest.mark.parametrize("hold", [Chain, Holder])
def test_statistics_that_are_not_frozen_may_be_read_but_not_trained(hold):
    model, total = hold(norm := evaluating_norm()), jax.jit(lambda m, x: m(x).sum())
    by_input = jax.grad(total, 1)(model, X)
    np.testing.assert_allclose(by_input, jax.grad(lambda x: norm(x).sum())(X), 1e-5)
    with pytest.raises(TypeError, match=r"BatchStat at .*mean.*layers\.freeze"):
        jax.grad(total)(model, X)


class Counter(nnx.Module):
    def __init__(self, counts):
        self.count, self.counts = nnx.Variable(jnp.zeros(())), counts

    def __call__(self, x):
        if self.counts:
            self.count[...] += 1
        return x + self.count[...]


@pytest.mark.parametrize("hold", [freeze, Holder])
def test_other_state_is_refused_only_if_it_changes(hold):
    run = jax.jit(lambda model: model(1.0))
    assert run(hold(Counter(False))) == 1
    with pytest.raises(TypeError, match=r"has state \(Variable at .*count"):
        run(hold(Counter(True)))


def test_astype_converts_parameters_and_no_statistics():
    half = astype(Chain(freeze(evaluating_norm())), jnp.float16)[0]
    assert (half.scale.dtype, half.mean.dtype) == (jnp.float16, jnp.float32)


def decaying(mask):
    return optax.chain(optax.add_decayed_weights(1.0, mask), optax.scale(-0.5))


def frozen_first():
    linear = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
    return Pair(nnx.data(freeze(linear)), evaluating_norm())


def plain_first():
    return Pair(
        to_nnx(Chain(Dense(jnp.ones((3, 3))))), nnx.Sequential(evaluating_norm())
    )


def halved(before, after):
    pairs = zip(before, jax.tree.leaves(after), strict=True)
    return [bool(old.any() and (old == 2 * new).all()) for old, new in pairs]


# A mask, and a model for which it picks the first leaf alone.
MASKS = [
    (frozen_mask, frozen_first),
    (functools.partial(reg.mask, min_ndim=2), plain_first),
]


@pytest.mark.parametrize(("mask", "build"), MASKS)
def test_a_modules_mask_serves_nnxs_optimizer_and_optax_alone(mask, build):
    model, first = build(), [True] + [False] * 4
    before = jax.tree.leaves(model)
    assert jax.tree.leaves(mask(model)) == first
    for tx in decaying(mask(model)), decaying(mask):
        updates, _ = tx.update(
            jax.tree.map(jnp.zeros_like, model), tx.init(model), model
        )
        assert halved(before, optax.apply_updates(model, updates)) == first
    optimizer = nnx.Optimizer(model, decaying(mask(model)), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
    assert halved(before, model) == first
    with pytest.raises(ValueError, match="no part of the Pair"):
        nnx.Optimizer(evaluating_norm(), decaying(mask(model)), wrt=nnx.Param)


def test_the_mask_of_a_state_fits_it_with_and_without_its_variables():
    state = nnx.state(evaluating_norm(), nnx.Param)
    for tree in state, nnx.as_pure(state):
        kept = jax.tree.map(lambda flag, x: flag or x, frozen_mask(state), tree)
        assert jax.tree.structure(kept) == jax.tree.structure(tree)


def test_a_modules_settings_are_compared_by_load(tmp_path):
    def build(**options):
        return nnx.LayerNorm(3, rngs=nnx.Rngs(0), **options)

    save(path := tmp_path / "model.msgpack", build())
    assert load(path, build(scale_init=jax.nn.initializers.zeros)).scale[...].all()
    with pytest.raises(ValueError, match=r"model\.epsilon is 1e-06 in the file"):
        load(path, build(epsilon=0.1))


def test_a_key_reaches_dropout_through_to_nnx():
    y = Chain(to_nnx(Dropout(0.5)))(np.ones(100, "f4"), key=KEY)
    assert set(y.tolist()) == {0, 2}


def test_a_residual_holds_a_foreign_module_through_any_map():
    linear = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    block = Residual(linear)
    assert block.layer.kernel[...] is linear.kernel[...]
    assert repr(block).startswith("Residual(Linear(")
    assert jax.tree.structure(frozen_mask(block)) == jax.tree.structure(block)


def test_foreign_layers_and_freezing(tmp_path):
    path = tmp_path / "model.msgpack"
    saved, fresh = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    for hold in Chain, Residual:
        save(path, model := hold(nnx.Sequential(saved, jnp.sin)))
        loaded = load(path, hold(freeze(nnx.Sequential(fresh, jnp.sin))))
        np.testing.assert_array_equal(loaded(jnp.ones(2)), model(jnp.ones(2)))


def test_an_nnx_module_of_the_first_release_opens_and_pickles_by_public_names():
    module = pickle.loads(Path(__file__).with_name("nnx_0.1.0.pickle").read_bytes())
    again = pickle.dumps(module)
    assert b"chainrax.layers._" not in again
    assert pickle.loads(again)(jnp.ones(2)) == 2


def test_penalties_take_parameters_and_no_state():
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    assert reg.l2(norm) == reg.l2(nnx.state(norm)) == 3  # the scale, not the variance
