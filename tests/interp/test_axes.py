"""Origin, spacing and points under optimizers, transforms and storage."""

import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from chainrax import interp, layers
from chainrax.interp import BSpline

POINTS, AT = np.float32([0, 1, 3, 4]), np.float32([10.5, 12.5, 17])
OPTIMIZER = optax.adamw(0.1, weight_decay=0.1)
pytestmark = pytest.mark.usefixtures("standard_promotion")


def build(points=POINTS, origin=10.0, **options):
    table = interp.interpolate(np.float32([1, 4, 2, 3]), BSpline(1), points=points)
    return table.scale(origin=origin, spacing=2.0, **options)


KINDS = {
    "known": build,
    "traced": lambda *args: jax.jit(build)(*args),
    "trainable": lambda *args: build(*args, trainable=True),
}


@jax.jit
def train(spline, state):
    gradient = jax.grad(lambda spline: jnp.sum(spline(AT) ** 2))(spline)
    updates, state = OPTIMIZER.update(gradient, state, spline)
    return optax.apply_updates(spline, updates), state


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_moves_only_trainable_axes(kind):
    before = KINDS[kind](POINTS, 10.0)
    after, _ = train(*train(before, OPTIMIZER.init(before)))
    assert not np.allclose(after.coefficients, before.coefficients)
    axes = [np.r_[s.origin, s.spacing, s.points[0]] for s in (after, before)]
    is_still = np.isclose(*axes, rtol=3e-7 * (kind == "traced"), atol=0)
    assert not is_still.any() if kind == "trainable" else is_still.all()


def test_gradients_by_given_axes_are_true_across_a_jit():
    def value(points, origin):
        return jax.jit(lambda spline: spline(14.0))(jax.jit(build)(points, origin))

    d_points, d_origin = jax.grad(value, (0, 1))(POINTS, 10.0)
    np.testing.assert_allclose([*d_points, d_origin], [0, 0.5, 0.5, 0, 0.5])


def test_scale_keeps_what_it_is_not_given():
    spline = build(trainable=True).scale().scale(spacing=4.0)
    assert (spline.origin.tolist(), len(jax.tree.leaves(spline))) == ([10], 1)
    assert dataclasses.replace(spline, coefficients=-spline.coefficients)(14.0) == -4


def test_a_jitted_function_sees_other_points_and_a_batch_maps():
    read = jax.jit(lambda spline: spline(12.0))
    assert [read(build(POINTS * k)) for k in (1, 2, 1)] == [4, 2.5, 4]
    batch = jax.vmap(build)(np.stack([POINTS, 2 * POINTS]))
    assert jax.vmap(read)(batch).tolist() == [4, 2.5]


def test_trained_points_that_cross_give_nan():
    spline = dataclasses.replace(build(trainable=True), points=(POINTS[[0, 2, 1, 3]],))
    assert np.isnan(spline(11.0))
    with pytest.raises(ValueError, match="strictly monotonic"):
        spline.scale(trainable=False)


def test_half_precision_coefficients_are_read_at_full_precision_coordinates():
    stripes = interp.interpolate(np.arange(3000) % 2, BSpline(1))
    assert layers.astype(stripes, jnp.bfloat16)(2500.25) == 0.25


def through_a_file(saved, like, path):
    layers.save(path, saved)
    return layers.load(path, like)


STORES = {
    "save": through_a_file,
    "flax": lambda saved, like, _: serialization.from_bytes(
        like, serialization.to_bytes(saved)
    ),
    "pickle": lambda saved, *_: pickle.loads(pickle.dumps(saved)),
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("kind", KINDS)
def test_training_resumes_from_what_was_stored(kind, store, tmp_path):
    spline, other = KINDS[kind](POINTS, 10.0), KINDS[kind](2 * POINTS, 5.0)
    saved = train(spline, OPTIMIZER.init(spline))
    like = other, OPTIMIZER.init(other)
    loaded = STORES[store](saved, like, tmp_path / "file")
    chex.assert_trees_all_equal(train(*loaded), train(*saved))


@pytest.mark.parametrize("store", STORES)
def test_stored_time_stamps_keep_their_digits_whatever_the_target(store, tmp_path):
    saved = build(origin=1_700_000_003)
    for like in (build(), jax.eval_shape(build, POINTS, 10.0)):
        assert STORES[store](saved, like, tmp_path / "file")(1_700_000_004) == 2.5


@pytest.mark.parametrize(
    ("spec", "points", "message"),
    [
        (BSpline(0), POINTS, "saved with the spec"),
        (BSpline(1), None, "the model lacks"),
    ],
)
def test_flax_names_what_differs_in_its_target(spec, points, message):
    like = interp.interpolate(POINTS, spec, points=points)
    with pytest.raises(ValueError, match=message):
        serialization.from_bytes(like, serialization.to_bytes(build()))
