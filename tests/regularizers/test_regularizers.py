import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import chainrax as cr
from chainrax import interp
from chainrax import regularizers as reg
from chainrax.layers import Chain, Dense, freeze

W = np.random.default_rng(0).standard_normal((2, 4, 3, 2), np.float32)


def bending(w):
    yy, xx = jnp.diff(w, 2, 1), jnp.diff(w, 2, 2)
    return (
        (yy**2).sum()
        + (xx**2).sum()
        + 2 * (jnp.diff(jnp.diff(w, 1, 1), 1, 2) ** 2).sum()
    )


FORMULAS = {
    reg.l2: lambda w: (w**2).sum(),
    reg.l1: lambda w: abs(w).sum(),
    reg.elastic_net: lambda w: (abs(w) + w**2).sum() / 2,
    reg.group_lasso: lambda w: jnp.linalg.norm(w.reshape(-1, 2), axis=0).sum(),
    reg.total_variation: lambda w: sum(abs(jnp.diff(w, axis=k)).sum() for k in (1, 2)),
    reg.bending_energy: bending,
    reg.diffusion: lambda w: sum((jnp.diff(w, axis=k) ** 2).sum() for k in (1, 2)),
}
each = pytest.mark.parametrize("penalty", FORMULAS, ids=lambda f: f.__name__)


@each
def test_against_autodiff_of_the_formula(penalty):
    def derivatives(f):
        return jax.jit(
            lambda w: (f(w), jax.grad(f)(w), jax.jacfwd(f)(w), jax.hessian(f)(w))
        )(W)

    chex.assert_trees_all_close(
        derivatives(penalty), derivatives(FORMULAS[penalty]), atol=1e-4, rtol=1e-5
    )


@each
def test_complex_parameters(penalty):
    cr.test_scalar(penalty, {"w": np.complex64(W[:1, :3] + 1j * W[1:, :3])})


@each
def test_finite_at_zero(penalty):
    zeros = jnp.zeros((1, 3, 1))
    assert not jax.grad(penalty)(zeros).any()
    chex.assert_tree_all_finite(jax.hessian(penalty)(zeros))


def test_half_precision_is_summed_in_float32():
    value, gradient = jax.value_and_grad(reg.l2)(jnp.full(10, 300, jnp.float16))
    assert (value, value.dtype, gradient.dtype) == (900_000, jnp.float32, jnp.float16)


def test_a_nested_chain_gets_a_structural_gradient():
    layer = Dense(jnp.ones((2, 2)), jnp.ones(2), jnp.tanh)
    model = Chain(layer, jnp.sin, Chain(freeze(layer), layer))
    value, gradient = jax.value_and_grad(reg.l2)(model)
    assert value == 8
    assert [x.sum() for x in jax.tree.leaves(gradient)] == [8, 0, 0, 0, 8, 0]
    cr.test_rrule(reg.l2, model)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 1 + 16),
        ({"biases": True}, 31),
        ({"select": "head"}, 16),
        ({"select": ["body[0]"], "biases": True}, 15),
        ({"exclude": "body.*.w"}, 16),
        ({"select": lambda path: "body" in path}, 1),
    ],
)
def test_selection_by_path(options, expected):
    model = {
        "body": [{"w": 1.0, "bias": 2.0, "bias_x": 4.0, "x_bias": 8.0}],
        "head": {"unbiased": 16.0, "steps": 32},
    }
    assert reg.l1(model, **options) == expected
    pairs = zip(*map(jax.tree.leaves, (model, reg.mask(model, **options))), strict=True)
    assert sum(leaf for leaf, flag in pairs if flag) == expected


def test_selection_by_a_chains_names_whatever_is_frozen():
    one, two, four = (Dense(jnp.full((1, 1), n)) for n in (1.0, 2.0, 4.0))
    model = Chain(freeze(one), body=Chain(first=two), head=four)
    assert reg.l1(model, select="head") == reg.l1(model, select="layers[2]") == 4
    assert reg.l1(model, exclude=["body.first.weight", "layers[0].weight"]) == 4


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_group_lasso_neither_underflows_nor_overflows(size):
    value, gradient = jax.value_and_grad(reg.group_lasso)(
        size * jnp.array([[3.0], [4]])
    )
    np.testing.assert_allclose(
        [value / size, *gradient[:, 0]], [5, 0.6, 0.8], rtol=1e-6
    )


def test_state_is_told_from_parameters_of_the_same_name():
    cache = {"cache": {"w": 1.0}}
    assert reg.l1(cache | {"w": 2.0}) == 3
    assert reg.l1({"model": cache | {"params": {"w": 2.0}}, "opt_state": 4.0}) == 2
    assert reg.l1([eqx.nn.Dropout(0.5), 2.0]) == 2


def test_other_libraries_models():
    assert reg.l2({"params": {"w": 2.0}, "batch_stats": {"var": 1.0}}) == 4
    mlp = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    gradient = eqx.filter_grad(reg.l2)(mlp)
    np.testing.assert_array_equal(gradient.layers[0].weight, 2 * mlp.layers[0].weight)
    assert not gradient.layers[0].bias.any()


@pytest.mark.parametrize("penalty", [reg.l2, reg.l1, reg.elastic_net, reg.group_lasso])
def test_min_ndim_leaves_out_vectors_and_numbers(penalty):
    model = {"kernel": W[0, 0], "scale": W[0, 0, 0], "gain": 2.0}
    both = jax.jit(jax.value_and_grad(lambda m: penalty(m, min_ndim=2)))
    value, gradient = both(model)
    assert value == both({"kernel": W[0, 0]})[0]
    chosen = {name: np.any(np.array(leaf)) for name, leaf in gradient.items()}
    assert chosen == reg.mask(model, min_ndim=2)
    assert chosen == {"kernel": True, "scale": False, "gain": False}


def test_of_an_interpolant_only_the_coefficients_count():
    spline = interp.interpolate(
        jnp.arange(4.0), interp.BSpline(1), extrapolate="fill", fill=7.0
    ).scale(origin=300.0, spacing=100.0)
    assert reg.l2(spline) == reg.l2({"table": [spline]}, biases=True) == 14
    assert sum(jax.tree.leaves(reg.mask(spline))) == 1
    assert reg.l1({"origin": 1.0, "spacing": 2.0, "fill": 4.0}) == 7


def test_the_mask_steers_weight_decay():
    model = Chain(Dense(jnp.ones((1, 1)), jnp.ones(1)))
    optimizer = optax.add_decayed_weights(0.5, mask=reg.mask(model))
    updates, _ = optimizer.update(cr.zero_tangent(model), optimizer.init(model), model)
    assert [x.item() for x in jax.tree.leaves(updates)] == [0.5, 0]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: reg.l2({"bias": 1.0, "n": 2}), "l2: nothing is selected"),
        (lambda: reg.diffusion(jnp.ones((1, 3, 1), "uint8")), r"uint8\[1,3,1.*astype"),
        (lambda: reg.l1({"w": 1.0}, select="v"), "select='v' matches no leaf"),
        (lambda: reg.l1(W, min_ndim=5), "nothing is selected.*min_ndim=5"),
        (lambda: reg.mask(W, min_ndim=1.5), "min_ndim must be a Python integer"),
        (lambda: reg.elastic_net(W, l1_ratio=2), "from 0 to 1"),
        (lambda: reg.group_lasso(W, axis=4), "has no axis 4"),
        (lambda: reg.total_variation(W[0, 0]), "Add a batch axis"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_a_pattern_must_be_a_string():
    with pytest.raises(TypeError, match="exclude takes a pattern"):
        reg.l1({"w": 1.0}, exclude=0)
