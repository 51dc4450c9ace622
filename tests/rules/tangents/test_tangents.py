import collections
import dataclasses
import operator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct
from hypothesis import given
from hypothesis import strategies as st

import chainrax as cr
from chainrax import NoTangent, Tangent, Thunk, ZeroTangent

ZERO, NO = ZeroTangent(), NoTangent()


def never():
    raise AssertionError("the thunk ran")


@pytest.mark.parametrize("x", [2.0, np.ones(2), jnp.full(2, jnp.nan), Tangent(a=1.0)])
@pytest.mark.parametrize("zero", [ZERO, NO])
def test_zeros_are_strong(zero, x):
    assert zero + x is x
    assert x + zero is x
    assert x - zero is x or x - zero == x
    assert zero * x == zero
    assert x * zero == zero


def test_markers_combine_as_in_chainrules():
    missing, thunk = cr.not_implemented("later"), Thunk(never)
    assert [NO + ZERO, ZERO + NO, NO - ZERO, ZERO - NO] == [NO] * 4
    assert [NO * ZERO, ZERO * NO, missing * ZERO, thunk * ZERO] == [ZERO] * 4
    assert thunk + ZERO is thunk
    assert all(x + missing is missing for x in (ZERO, 1.0, thunk, Tangent(a=1.0)))
    assert ZERO - 2.0 == -2.0
    assert 1.0 - Thunk(lambda: 3.0) == -2.0
    with pytest.raises(NotImplementedError, match="later"):
        1.0 - missing


small = st.integers(-9, 9).map(float)
sparse = st.dictionaries(st.sampled_from("abc"), small).map(lambda d: Tangent(**d))


@given(sparse, sparse, small)
def test_sparse_arithmetic_matches_dense(s, t, k):
    def dense(tangent):
        return np.array(list((dict.fromkeys("abc", 0.0) + tangent).values()))

    np.testing.assert_array_equal(dense(k * s - t), k * dense(s) - dense(t))
    assert sum([s, t]) == t + s
    assert cr.dot(s, t) == dense(s) @ dense(t)
    assert (s == t) == np.array_equal(dense(s), dense(t))


def test_nested_fields_add_elementwise():
    total = Tangent(layers=[Tangent(w=1.0), ZERO]) + Tangent(
        layers=(Tangent(w=2.0), 4.0)
    )
    assert total == Tangent(layers=Tangent(Tangent(w=3.0), 4.0))
    assert total.layers[0].w == 3.0
    assert repr(Tangent(w=jnp.ones((3, 4)), b=ZERO)) == (
        "Tangent(w=float32[3,4], b=ZeroTangent())"
    )


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Tangent(1.0, a=2.0), "by position or by name"),
        (lambda: Tangent(a=1.0) + Tangent(1.0), "mirror different primals"),
        (lambda: Tangent(a=jnp.ones(2)) + Tangent(a=1.0), "mirror different primals"),
        (lambda: Tangent(a=1.0) * jnp.ones(2), "scaled by a scalar"),
        (lambda: Thunk(1.0), r"Thunk\(lambda"),
        (lambda: cr.unbroadcast(jnp.ones(3), jnp.ones((2, 3))), "does not broadcast"),
        (lambda: cr.Symmetric()(jnp.ones((2, 3))), "square matrices"),
        (lambda: cr.Masked(np.ones(2))(jnp.ones(3)), "mask has shape"),
        (lambda: cr.ProjectTo(jnp.ones(2), structure=jnp.sum)(jnp.ones(2)), "keep the"),
        (lambda: cr.ProjectTo([1.0], structure=[3]), "Give a projector"),
        (lambda: cr.canonicalize([1.0, 2.0], [1.0]), "has 1 entries"),
        (lambda: cr.canonicalize({"b": None}, Tangent(b=1.0)), "primal is None"),
        (lambda: cr.canonicalize({"w": 1.0}, 1.0), r"Write Tangent\(w=...\)"),
        (lambda: cr.canonicalize(1.0, Tangent(w=1.0)), "Give an array"),
    ],
)
def test_misuse_is_explained(action, message):
    with pytest.raises(TypeError, match=message):
        action()


class Named(NamedTuple):
    weight: jax.Array
    bias: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    weight: jax.Array
    bias: jax.Array
    label: str = dataclasses.field(default="x", metadata={"static": True})


class Struct(struct.PyTreeNode):
    weight: jax.Array
    bias: jax.Array


class Nnx(nnx.Module):
    def __init__(self, weight, bias):
        self.weight, self.bias, self.size = nnx.Param(weight), nnx.Param(bias), 2


class Eqx(eqx.Module):
    weight: jax.Array
    bias: jax.Array
    activation: object = jnp.tanh


@jax.tree_util.register_pytree_node_class
class Keyless:
    def __init__(self, weight, bias):
        self.weight, self.bias = weight, bias

    def tree_flatten(self):
        return (self.weight, self.bias), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.parametrize(
    "kind",
    [dict, collections.OrderedDict, Named, Registered, Struct, Nnx, Eqx, Keyless],
)
@pytest.mark.parametrize("transform", [lambda f: f, eqx.filter_jit])
def test_a_tangent_names_the_fields_of_any_primal(kind, transform):
    def get(model, name):
        return (model[name] if isinstance(model, dict) else getattr(model, name))[...]

    f = cr.custom_rule(lambda model: get(model, "weight").sum())
    f.def_rrule(lambda m: (f(m), lambda dy: Tangent(weight=7 * dy * get(m, "weight"))))
    model = kind(weight=jnp.ones(2), bias=jnp.ones(3))
    (gradient,) = transform(lambda model: cr.gradient(f, model))(model)
    assert type(gradient) is kind
    assert get(gradient, "weight").tolist() == [7, 7]
    assert get(gradient, "bias").tolist() == [0, 0, 0]
    with pytest.raises(cr.RuleError, match=r"'wieght'.*Did you mean 'weight'"):
        cr.canonicalize(model, Tangent(wieght=1.0))


def test_constant_fields_take_only_zeros():
    model = Registered(jnp.ones(2), 3)
    assert cr.canonicalize(model, Tangent(label=NO, bias=0)).bias == NO
    for field in ("label", "bias"):
        with pytest.raises(cr.RuleError, match=rf"primal\.{field} .*constant") as error:
            cr.canonicalize(model, Tangent(**{field: 1.0}))
        assert error.value.path == f"primal.{field}"


def test_projection_casts_through_a_pytree():
    primal = {"half": jnp.ones(2, jnp.float16), "real": 1.0, "n": 3}
    result = cr.ProjectTo(primal)(Tangent(half=jnp.ones(2), real=2 + 1j, n=1.0))
    assert (result["half"].dtype, result["real"], result["n"]) == (jnp.float16, 2, NO)
    assert cr.ProjectTo(primal)(ZERO) == ZERO
    assert isinstance(cr.ProjectTo(primal)(Thunk(never)), Thunk)


@pytest.mark.parametrize(
    ("projector", "expected"),
    [
        (cr.Symmetric(), [[1, 2.5], [2.5, 4]]),
        (cr.Triangular(), [[1, 0], [3, 4]]),
        (cr.Triangular(lower=False, unit=True), [[0, 2], [0, 0]]),
        (cr.Diagonal(), [[1, 0], [0, 4]]),
        (cr.Masked(np.array([True, False])), [[1, 0], [3, 0]]),
        (lambda t: t - t.mean(), [[-1.5, -0.5], [0.5, 1.5]]),
    ],
)
def test_projectors(projector, expected):
    matrix = jnp.array([[1.0, 2], [3, 4]])
    pair = {"a": matrix, "b": matrix}
    result = cr.ProjectTo(pair, structure=Tangent(a=projector))(pair)
    assert result["a"].tolist() == expected
    assert result["b"].tolist() == matrix.tolist()


@pytest.mark.parametrize("shape", [(), (3,), (4, 1), (1, 1, 3), (2, 4, 3)])
def test_unbroadcast_is_the_transpose_of_broadcasting(shape):
    primal, tangent = jnp.ones(shape), jnp.arange(24.0).reshape(2, 4, 3)
    (expected,) = jax.vjp(lambda x: jnp.broadcast_to(x, (2, 4, 3)), primal)[1](tangent)
    np.testing.assert_array_equal(
        cr.unbroadcast(tangent, primal), expected, strict=True
    )


def test_a_tangent_keeps_its_order_and_joins_one_in_another_order():
    tangent = Tangent(weight=1.0, bias=2.0)
    assert list(jax.jit(lambda t: t)(tangent)) == list(tangent) == [1, 2]
    assert list(-2 * tangent) == [-2, -4]
    other = Tangent(bias=20.0, weight=10.0)
    assert list(jax.tree.map(lambda a, b: a + b, tangent, other)) == [11, 22]


def test_jit_sees_the_order_of_a_tangents_fields():
    difference = jax.jit(lambda tangent: operator.sub(*tangent))
    doubled = jax.jit(lambda tangent: 2 * tangent)
    tangents = [cr.Tangent(a=1.0, b=2.0), cr.Tangent(b=2.0, a=1.0)] * 2
    assert list(map(difference, tangents)) == [-1, 1] * 2
    assert [list(doubled(tangent)) for tangent in tangents] == [[2, 4], [4, 2]] * 2
    whole = jax.tree.map(difference, tangents, is_leaf=lambda x: x is not tangents)
    assert whole == [-1, 1] * 2
