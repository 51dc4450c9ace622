"""When two builds of a model have one structure, and so share compiled code."""

import argparse
import contextvars
import dataclasses
import functools
import logging
import os
import threading
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax.layers import Chain, Dense, Layer, Linen, constant
from tests.layers.models import X, build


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


SCALE = 1.0


def scaled(x):
    return x * SCALE


def through_a_helper(x):
    return scaled(x)


@dataclasses.dataclass(frozen=True)
class ReadsAGlobal:
    def __call__(self, x):
        return x * SCALE


@dataclasses.dataclass
class Settings:
    scale: float = 1.0

    def __call__(self, x):
        return x * self.scale


class Activated(eqx.Module):
    activation: object = eqx.field(static=True)

    def __call__(self, x, *, key=None):
        return self.activation(x)


class Plain:
    __slots__ = ("__dict__", "slot")

    @property
    def via_property(self):
        return self.scale

    def apply(self, x):
        return x * self.slot


def readers():
    """Functions that multiply by a setting, and one that changes all the settings."""
    module, local = types.ModuleType("settings"), threading.local()
    namespace, plain, settings = argparse.Namespace(), Plain(), Settings()
    nested = types.SimpleNamespace(inner={"list": [plain]})
    array, variable = np.ones((), "f4"), contextvars.ContextVar("scale")

    class Class:
        pass

    instance = Class()

    def change(value, monkeypatch):
        for owner in module, local, namespace, plain, settings, Class:
            owner.scale = value
        plain.slot = array[...] = value
        variable.set(value)
        monkeypatch.setitem(globals(), "SCALE", value)
        monkeypatch.setenv("CHAINRAX_TEST_SCALE", str(value))

    def read(owner, x):
        return x * owner.scale

    return change, {
        "global": scaled,
        "helper": through_a_helper,
        "frozen dataclass": ReadsAGlobal(),
        "mutable dataclass": settings,
        "method and slot": plain.apply,
        "namespace": lambda x: x * namespace.scale,
        "namespace passed on": functools.partial(read, namespace),
        "module": lambda x: x * module.scale,
        "module passed on": lambda x: read(module, x),
        "class": lambda x: x * Class.scale,
        "class of an instance": lambda x: read(instance, x),
        "property": lambda x: x * plain.via_property,
        "nested": lambda x: x * nested.inner["list"][0].scale,
        "thread local": lambda x: x * local.scale,
        "context variable": lambda x: x * variable.get(),
        "array": lambda x: x * array.item(),
        "environment": lambda x: x * float(os.environ["CHAINRAX_TEST_SCALE"]),
        "getenv": lambda x: x * float(os.getenv("CHAINRAX_TEST_SCALE")),
        "JAX's Partial": jax.tree_util.Partial(lambda one, x: scaled(one * x), 1.0),
        "static field": eqx.nn.Sequential([eqx.nn.Lambda(jnp.abs), Activated(scaled)]),
    }


@pytest.mark.parametrize("name", readers()[1])
def test_a_rebuilt_model_sees_a_changed_setting(name, monkeypatch):
    change, functions = readers()
    run = jax.jit(lambda model, x: model(x))

    def model():
        return Chain(functions[name])

    for value in 2.0, 3.0:
        change(value, monkeypatch)
        first = model()
        assert run(first, 1.0) == value
        assert jax.tree.structure(model()) == jax.tree.structure(first)


def test_so_do_an_activation_and_a_constant(monkeypatch):
    class Configured(Layer):
        settings: object = constant()

        def __call__(self, x):
            return x * self.settings.scale

    run, settings = jax.jit(lambda model, x: model(x)), argparse.Namespace()
    for settings.scale in 2.0, 3.0:
        monkeypatch.setitem(globals(), "SCALE", settings.scale)
        dense = Dense(np.ones((1, 1), "f4"), None, scaled)
        assert run(Chain(dense, Configured(settings)), X[0, :1]) == settings.scale**2
        assert dense.activation == scaled


class Gain(Layer):
    settings: object = constant()
    find: object = constant(lambda settings: settings)

    def __call__(self, x):
        return x * self.find(self.settings).gain


class Knobs:
    gain = 1.0


@dataclasses.dataclass(frozen=True)
class Holds:
    knobs: object

    def __call__(self, x):
        return x * self.knobs.gain


@dataclasses.dataclass(frozen=True)
class Record:
    knobs: object


@pytest.mark.parametrize(
    ("hold", "find"),
    [
        (lambda knobs: knobs, lambda knobs: knobs),
        (lambda knobs: {"a": [1, knobs]}, lambda held: held["a"][1]),
        (Record, lambda held: held.knobs),
    ],
)
def test_a_plain_constant_is_never_stale(hold, find):
    run, knobs = jax.jit(lambda layer: layer(1.0)), Knobs()
    layer = Gain(hold(knobs), find)
    assert find(layer.settings) is knobs
    for gain in 2.0, 3.0, 2.0:
        find(layer.settings).gain = gain
        rebuilt = Gain(hold(knobs), find)
        assert run(layer) == run(rebuilt) == layer(1.0) == gain
        assert jax.tree.structure(rebuilt) == jax.tree.structure(layer)
    assert run._cache_size() <= 3


@dataclasses.dataclass(unsafe_hash=True)
class HashedKnobs:
    gain: float = 1.0


@pytest.mark.parametrize(
    ("kind", "hold"),
    [
        (HashedKnobs, Gain),
        (Knobs, Holds),
        (Knobs, lambda x: Activated(Holds(x).__call__)),
    ],
)
def test_a_rebuilt_model_sees_other_changed_objects(kind, hold):
    run, knobs = jax.jit(lambda model: model(1.0)), kind()
    for knobs.gain in 2.0, 3.0:
        assert run(Chain(hold(knobs))) == knobs.gain


class SlottedKnobs:
    __slots__ = ("gain",)


@dataclasses.dataclass
class KnobsWithAnArray:
    table: object = dataclasses.field(default_factory=lambda: np.ones(2))
    gain: float = 1.0


@pytest.mark.parametrize("kind", [SlottedKnobs, KnobsWithAnArray])
def test_a_changed_constant_that_can_have_no_alias_is_refused(kind):
    run, knobs = jax.jit(lambda layer: layer(1.0)), kind()
    knobs.gain = 2.0
    assert run(Gain(knobs)) == 2
    knobs.gain = 3.0
    with pytest.raises(ValueError, match=r"Gain\.settings is a constant, but its"):
        run(Gain(knobs))


def test_a_program_traced_after_a_change_serves_no_later_build():
    run, settings = jax.jit(lambda model, x: model(x)), argparse.Namespace()
    early, _ = (Chain(lambda x: x * settings.scale) for settings.scale in (1.0, 2.0))
    assert run(early, 1.0) == 2  # as in any Python closure
    settings.scale = 1.0
    assert run(Chain(early[0]), 1.0) == 1


def test_the_sign_of_a_zero_counts():
    first, second = (Chain(functools.partial(jnp.divide, 1, z)) for z in (0.0, -0.0))
    assert jax.tree.structure(first) != jax.tree.structure(second)


RULE = with_rule(2.0)
LOG = logging.getLogger(__name__)


def test_what_a_function_does_not_read_keeps_no_builds_apart():
    trainer = types.SimpleNamespace(scale=2.0, step=0)

    def logged(x):
        import scipy.special

        LOG.debug("called")
        return RULE(x) * trainer.scale * float(scipy.special.gamma(2))

    before = Chain(logged)
    assert jax.grad(before)(1.0) == 4
    trainer.step += 1
    assert jax.tree.structure(Chain(logged)) == jax.tree.structure(before)


def test_building_runs_no_property():
    class Counter:
        count = 0

        @property
        def next(self):
            self.count += 1

    counter = Counter()
    Chain(lambda x: counter.next)
    assert counter.count == 0
