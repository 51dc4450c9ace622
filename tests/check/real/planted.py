"""Real functions in float32, with a fault of 1% planted in their backward pass."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from flax import linen

from tests.check.real import (
    activations,
    layers,
    linalg,
    losses,
    probability,
    solvers,
    special,
)
from tests.check.real.case import Draws, Truth, at, is_float_array, wrong

draw = Draws(8)
UNTOUCHED = {
    case.name: case
    for subject in (activations, special, linalg, solvers, probability, losses, layers)
    for case in subject.CASES
}


def spoil(x, fault):
    """The identity, with `fault` applied to its cotangent."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, dy: (fault(dy),))
    return identity(x)


def whole_leaf(dx):
    return 1.01 * dx


def one_element(dx):
    return dx.ravel().at[jnp.argmax(abs(dx))].multiply(0.99).reshape(dx.shape)


def plant(name, fault, path=""):
    """A case, with a fault in the first float leaf that has this in its path."""
    case = UNTOUCHED[name]

    def fn(*args):
        pairs, tree = jax.tree.flatten_with_path(args)
        leaves = [leaf for _, leaf in pairs]
        index = next(
            index
            for index, (keys, leaf) in enumerate(pairs)
            if is_float_array(leaf) and path in jax.tree_util.keystr(keys)
        )
        leaves[index] = spoil(leaves[index], fault)
        return case.fn(*jax.tree.unflatten(tree, leaves))

    title = f"{name}, with 1% in {fault.__name__.replace('_', ' ')}"
    return dataclasses.replace(case, truth=Truth.WRONG, name=title, fn=fn)


def too_large(linear, y):
    return 1.01 * solvers.divide(linear, y)


def spoilt_gelu(x):
    return linen.gelu(spoil(x, whole_leaf))


CASES = [
    plant("softmax at a tie", one_element),
    plant("log_softmax far out", whole_leaf),
    plant("causal attention", one_element, "[1]"),
    plant("standardize after a bias, whose gradient is zero", whole_leaf),
    plant("a floor that depends on the dtype", whole_leaf),
    plant("a matmul preset inside a scan", one_element, "[1]"),
    plant("gammainc", whole_leaf),
    plant("erfinv", one_element),
    plant("t.logpdf", whole_leaf, "[1]"),
    plant("expm", one_element),
    plant("svd", whole_leaf),
    plant("solve with assume_a='pos'", whole_leaf),
    plant("cholesky of one triangle", whole_leaf),
    plant("complex eigenvectors", whole_leaf),
    plant("cg", whole_leaf),
    plant("bicgstab", one_element),
    plant("odeint", whole_leaf),
    plant("lineax LU", one_element),
    plant("truncated normal draws", whole_leaf),
    plant("Gumbel softmax", one_element),
    plant("ctc_loss", one_element),
    plant("nnx.MultiHeadAttention", whole_leaf, "query.kernel"),
    plant("a Linen transformer block", one_element, "['key']['kernel']"),
    plant("eqx.nn.MultiheadAttention, whose dropout rate is a setting", whole_leaf),
    wrong(
        "Newton's method, with 1% in the tangent solve",
        lambda a: solvers.lambert_w(a, too_large),
        at(1.5),
        reference=lambda a: scipy.special.lambertw(a).real,
    ),
    wrong(
        "bisection, with 1% in the tangent solve",
        lambda a: solvers.cube_root(a, tangent_solve=too_large),
        at(3),
        reference=np.cbrt,
    ),
    layers.from_linen(
        "a Linen network, with 1% in its activation",
        linen.Sequential([linen.Dense(6), spoilt_gelu, linen.Dense(2)]),
        draw.normal(4, 3),
        truth=wrong,
    ),
    wrong(
        "a series with 1% below a cut that depends on the dtype",
        lambda x: activations.series_below_a_cut(
            jnp.where(x < jnp.finfo(x.dtype).eps ** (1 / 6), spoil(x, whole_leaf), x)
        ),
        at(0.05),
        reference=lambda x: np.sinc(x / (2 * np.pi)) ** 2 / 2,
    ),
]
