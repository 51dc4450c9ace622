"""What a check is about: a function of its float leaves, a point, and the value."""

import copy
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals import is_tracer
from chainrax._support.leaves import FloatFunction, PyTree, is_differentiable, split
from chainrax._support.parameters import frozen_leaves
from chainrax._support.paths import Patterns, leaf_paths, matching
from chainrax.check._vectors import Arrays, Vectors, joined, to_vector
from chainrax.rules import CustomRule, canonicalize


class FloatLeaf(NamedTuple):
    """A leaf that the check moves. `values` holds it as a vector."""

    number: int
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray


class Primal(NamedTuple):
    """The function's value at the point.

    Attributes:
        outputs: Its float arrays.
        paths: Their paths.
        outline: The whole value, with stand-ins for its leaves.
        traces: Whether the function works under jit.
    """

    outputs: list[jax.Array]
    paths: list[str]
    outline: PyTree
    traces: bool

    def vector(self) -> np.ndarray:
        return joined(list(map(to_vector, self.outputs)))


class Problem:
    """A call as a function from a list of float arrays to a list of float arrays.

    A callable pytree, or the owner of a method, is perturbed too, as `self`. Left alone
    are the leaves that are `fixed`, frozen, or whose derivative is `missing`.
    """

    def __init__(
        self,
        where: str,
        f: Callable[..., PyTree],
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, Any],
        fixed: Patterns,
        missing: Sequence[str],
    ) -> None:
        self.kwargs, self.args = kwargs, args
        method = f.__func__ if isinstance(f, types.MethodType) else None
        owner = f.__self__ if isinstance(f, types.MethodType) else f
        self.rule: Any = method or f
        self.rule_args = (owner, *args) if method else args

        def call(owner: Any, args: tuple[PyTree, ...]) -> PyTree:
            return method(owner, *args, **kwargs) if method else owner(*args, **kwargs)

        leaves = jax.tree.leaves((owner, args))
        paths = leaf_paths(owner, "self") + leaf_paths(args, "args")
        roots = {"self": owner, "args": args}
        held = matching(where, "fixed", fixed, roots) if fixed else [False] * len(paths)
        frozen = frozen_leaves((owner, args))
        self.has_frozen = any(frozen)
        if any(map(is_tracer, leaves)):
            raise TypeError(
                f"{where} needs concrete arguments, but got a tracer. Call it outside "
                "jit, grad and vmap."
            )
        moving = [
            is_differentiable(leaf)
            and not (held[n] or frozen[n] or paths[n] in missing)
            for n, leaf in enumerate(leaves)
        ]
        self.function = FloatFunction(call, (owner, args), moving)
        self._inputs = self.function.inputs
        self.point = list(map(jnp.asarray, self.function.point))
        self.leaves = [
            FloatLeaf(n, paths[place], x.shape, x.dtype, to_vector(x))
            for n, (place, x) in enumerate(
                zip(self._inputs.holes, self.point, strict=True)
            )
        ]

    def evaluate(self) -> Primal:
        """Call the function. An error in it is the caller's, not the rule's."""
        outlines = []

        def outputs_at(floats: Arrays) -> list[jax.Array]:
            value = self.function.value(floats)
            outlines.append(jax.tree.map(_stand_in, value))
            return list(map(jnp.asarray, split(value, is_differentiable)[0]))

        try:
            outputs, traces = jax.jit(outputs_at)(self.point), True
        except Exception:
            outputs, traces = outputs_at(self.point), False
        _, rest = split(outline := outlines[-1], is_differentiable)
        return Primal(
            outputs, rest.pick(leaf_paths(outline, "output")), outline, traces
        )

    def pull(self, floats: Arrays, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        """The rule's value, and its cotangent for each leaf."""
        outputs, pullback = jax.vjp(self.function, list(floats))
        return outputs, pullback(_like(cotangents, outputs))[0]

    def push(self, floats: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The rule's value, and its tangent."""
        return jax.jvp(self.function, (list(floats),), (_like(tangents, floats),))

    def with_function(self, function: Callable[[Arrays], Arrays]) -> "Problem":
        """The same point, for another function of its floats."""
        other = copy.copy(self)
        other.rule, other.function = None, FloatFunction(function, (self.point,))
        return other

    def own_rules(self) -> tuple[Any, Any]:
        """The rrule and the frule, as written, if the function is a `custom_rule`."""
        if not isinstance(self.rule, CustomRule):
            return None, None
        lookups = self.rule.rrule_for, self.rule.frule_for
        rrule, frule = (find(*self.rule_args, **self.kwargs) for find in lookups)
        return rrule, frule

    def own_path(self, path: str) -> str:
        """The leaf that a rule's error names, or "" if it is none of ours."""
        is_method = len(self.rule_args) > len(self.args)
        if is_method and (match := re.match(r"args\[(\d+)\]", path)):
            position = int(match[1])
            root = f"args[{position - 1}]" if position else "self"
            path = root + path[match.end() :]
        return path if any(leaf.path == path for leaf in self.leaves) else ""

    def direction(self, tangents: PyTree) -> Vectors:
        """One tangent per argument, as one vector for each leaf."""
        is_bare = len(self.args) == 1 and type(tangents) is not tuple
        parts = tangent_vectors(self.args, (tangents,) if is_bare else tangents)
        of_owner = [None] * (len(self._inputs.leaves) - len(parts))
        return [
            np.zeros_like(leaf.values) if part is None else part
            for leaf, part in zip(
                self.leaves, self._inputs.pick(of_owner + parts), strict=True
            )
        ]


def tangent_vectors(primal: PyTree, tangent: PyTree) -> list[Any]:
    """A tangent as a vector for each float leaf of `primal`, else None."""
    leaves, treedef = jax.tree.flatten(primal)
    parts = treedef.flatten_up_to(canonicalize(primal, tangent))  # type: ignore[attr-defined]
    return [
        to_vector(part if is_differentiable(part) else np.zeros_like(leaf))
        if is_differentiable(leaf)
        else None
        for leaf, part in zip(leaves, parts, strict=True)
    ]


def _like(arrays: Arrays, models: Arrays) -> list[jax.Array]:
    pairs = zip(arrays, models, strict=True)
    return [jnp.asarray(array).astype(model.dtype) for array, model in pairs]


def _stand_in(leaf: Any) -> np.ndarray | int:
    """A concrete leaf of the same type, without memory of its own."""
    if is_differentiable(leaf):
        return np.broadcast_to(np.zeros((), jax.typeof(leaf).dtype), np.shape(leaf))
    return 0
