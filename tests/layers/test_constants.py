"""When two builds of a model have one structure, and so share compiled code."""

import flax.linen as nn
import jax
import pytest

import chainrax as cr
from chainrax.layers import Chain, Linen
from tests.layers.models import build


def test_two_builds_have_one_structure_unless_they_differ():
    structures = [jax.tree.structure(build(slope)) for slope in (2.0, 2.0, 3.0)]
    assert structures[0] == structures[1] != structures[2]


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x


def with_rule(factor):
    f = cr.custom_rule(lambda x: x)
    f.def_rrule(lambda x: (f(x), lambda dy: factor * dy))
    return f


def with_stock_rule(factor):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, dy: (factor * dy,))
    return f


def linen(factor):
    return Linen(nn.Dense(3, kernel_init=nn.initializers.normal(factor)), {})


@pytest.mark.parametrize("make", [Scale, with_rule, with_stock_rule, linen])
def test_two_builds_of_a_callable_object_are_equal_unless_they_differ(make):
    first, same, other = (jax.tree.structure(Chain(make(n))) for n in (2.0, 2.0, 3.0))
    assert first == same != other


def test_an_object_with_state_out_of_sight_equals_only_itself():
    class Slotted(Scale):
        __slots__ = ("factor",)

    run = jax.jit(lambda model: model(1.0))
    assert [run(Chain(Slotted(n))) for n in (2.0, 3.0)] == [2, 3]
