"""Refusing state that JAX would lose, or train, once it has copied a model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import PyTree, is_inexact
from chainrax._support.parameters import (
    is_frozen,
    is_instance,
    is_state,
    is_variable,
    state_classes,
)
from chainrax.layers._base.nodes import children

# The attributes that NNX's `eval()` turns on and its `train()` turns off.
_EVALUATION_FLAGS = ("use_running_average", "deterministic")


class _State(NamedTuple):
    """A piece of state. `is_training` is None if no module around it has modes."""

    path: str
    node: Any
    is_frozen: bool
    is_training: bool | None

    def __str__(self) -> str:
        return f"{type(self.node).__name__} at {self.path}"


def _find_state(layer: PyTree) -> list[_State]:
    # Every call of a layer comes here, and hardly any has state.
    boxes = state_classes()
    found = jax.tree.leaves(layer, lambda node: isinstance(node, boxes))
    if not any(isinstance(node, boxes) and is_state(node) for node in found):
        return []
    return list(_states(_State("", layer, False, None)))


def _states(outer: _State) -> Iterator[_State]:
    path, node, frozen, is_training = outer
    if is_state(node):
        yield outer
        return
    if is_instance(node, "flax.nnx", "Module"):
        flags = [vars(node).get(name) for name in _EVALUATION_FLAGS]
        if flags := [flag for flag in flags if isinstance(flag, bool)]:
            is_training = not all(flags)
    frozen = frozen or is_frozen(node)
    for step, child in children(node):
        yield from _states(_State(path + step, child, frozen, is_training))


def refuse_state(layer: PyTree, where: str, *, frozen: bool = False) -> list[_State]:
    """Refuse state, unless it is in evaluation mode or frozen. Return what is left."""
    found = _find_state(layer)
    for state in found:
        may_change = state.is_training is None and not (frozen or state.is_frozen)
        if state.is_training or may_change or not is_variable(state.node):
            raise stateful_error(where, layer, str(state))
    return found


def traced_state(layer: PyTree, where: str) -> list[_State]:
    """The NNX state that a transform has copied, so that its updates would be lost.

    Outside transforms a user's layer updates the very module that it was given, and
    Equinox's state is passed in and out by hand.
    """
    found = [
        state
        for state in _find_state(layer)
        if is_variable(state.node) and any(map(is_tracer, jax.tree.leaves(state.node)))
    ]
    for state in found:
        if state.is_training:
            raise stateful_error(where, layer, str(state))
    return found


@contextlib.contextmanager
def holding(states: list[_State], layer: PyTree, where: str) -> Iterator[None]:
    """Refuse a call that changes `states`, or that would have them trained."""
    for state in states:
        if not state.is_frozen:
            refuse_gradient(state.node, _untrainable_error(state, layer, where))
    before = [state.node.get_raw_value() for state in states]
    yield
    changed = [
        (state, value)
        for state, value in zip(states, before, strict=True)
        if state.node.get_raw_value() is not value
    ]
    for state, value in changed:
        state.node.set_raw_value(value)
    if changed:
        raise stateful_error(where, layer, str(changed[0][0]))


def _untrainable_error(state: _State, layer: PyTree, where: str) -> TypeError:
    return TypeError(
        f"{where}: {type(layer).__name__} has state ({state}), which would get a "
        "gradient and be trained like a parameter. Wrap its module in layers.freeze."
    )


def refuse_gradient(tree: PyTree, error: Exception) -> None:
    """Raise `error` if `tree` is being differentiated, or as soon as it is.

    Only a rule can tell, since a `jit` around the call hides a `grad` around that.
    """

    def refuse(*_: object) -> NoReturn:
        raise error

    if tracers := [x for x in jax.tree.leaves(tree) if is_tracer(x) and is_inexact(x)]:
        tripwire = jax.custom_jvp(lambda x: x)
        tripwire.defjvp(refuse)
        tripwire(tracers)


def stateful_error(where: str, module: object, state: str) -> TypeError:
    """The error for a module whose `state` would have to change."""
    return TypeError(
        f"{where}: {type(module).__name__} has state ({state}), which an immutable "
        "layer cannot update: statistics would never change and random masks would "
        "repeat. Build the outer model with that library, and put chainrax layers "
        "inside it. To hold an NNX module still, call its eval() and wrap it in "
        "layers.freeze. For dropout, layers.Dropout takes a key instead."
    )
