"""A function and a point, reduced to the float leaves that a check perturbs."""

import copy
import dataclasses
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals import is_tracer
from chainrax._support.leaves import is_differentiable, replaced
from chainrax._support.parameters import frozen_leaves
from chainrax._support.paths import Patterns, leaf_paths, matching
from chainrax.rules import CustomRule, canonicalize


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A float leaf of the arguments. `values` holds it flat, in double precision."""

    number: int
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray

    def index(self, element: int) -> tuple[int, ...]:
        """Where a flat element lies."""
        return tuple(map(int, np.unravel_index(element, self.shape)))


def widest(dtype: Any) -> np.dtype:
    """The double-precision type of the same kind."""
    return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64)


def to_host(array: Any) -> np.ndarray:
    """A flat NumPy array in double precision."""
    array = np.asarray(array)
    return array.astype(widest(array.dtype), copy=False).ravel()


def epsilon(dtype: Any) -> float:
    """The spacing of a float type at 1."""
    return float(jnp.finfo(dtype).eps)


class Problem:
    """A call as a function from a list of float arrays to a list of float arrays.

    A callable pytree, or the owner of a method, is perturbed too, as `self`. Left alone
    are the leaves that are `fixed`, frozen, or whose derivative is `missing`.
    """

    def __init__(
        self,
        where: str,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        fixed: Patterns,
        missing: Sequence[str],
    ) -> None:
        self.kwargs, self.args = kwargs, args
        self._replacement: Callable[[Sequence[Any]], Any] | None = None
        is_method = isinstance(f, types.MethodType)
        self._method = f.__func__ if isinstance(f, types.MethodType) else None
        owner = f.__self__ if isinstance(f, types.MethodType) else f
        self.rule: Any = self._method or f
        self.rule_args = (owner, *args) if is_method else args
        self._all, self._treedef = jax.tree.flatten((owner, args))
        paths = leaf_paths(owner, "self") + leaf_paths(args, "args")
        roots = {"self": owner, "args": args}
        held = matching(where, "fixed", fixed, roots) if fixed else [False] * len(paths)
        frozen = frozen_leaves((owner, args))
        self.has_frozen = any(frozen)
        self._places = [
            place
            for place, leaf in enumerate(self._all)
            if is_differentiable(leaf)
            and not (held[place] or frozen[place] or paths[place] in missing)
        ]
        if any(map(is_tracer, self._all)):
            raise TypeError(
                f"{where} needs concrete arguments, but got a tracer. Call it outside "
                "jit, grad and vmap."
            )
        self.point = [jnp.asarray(self._all[place]) for place in self._places]
        self.leaves = [
            Leaf(number, paths[place], array.shape, array.dtype, to_host(array))
            for number, (place, array) in enumerate(
                zip(self._places, self.point, strict=True)
            )
        ]

    def value(self, floats: Sequence[Any]) -> Any:
        """The function's own value at other floats."""
        if self._replacement is not None:
            return self._replacement(floats)
        leaves = replaced(self._all, self._places, floats)
        owner, args = jax.tree.unflatten(self._treedef, leaves)
        if self._method is not None:
            return self._method(owner, *args, **self.kwargs)
        return owner(*args, **self.kwargs)

    def replace_function(self, function: Callable[[Sequence[Any]], Any]) -> "Problem":
        """The same point, for another function of its floats."""
        other = copy.copy(self)
        other.rule, other._replacement = None, function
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
        if self._method is not None and (match := re.match(r"args\[(\d+)\]", path)):
            position = int(match[1])
            root = f"args[{position - 1}]" if position else "self"
            path = root + path[match.end() :]
        return path if any(leaf.path == path for leaf in self.leaves) else ""

    def direction(self, tangents: Any) -> list[np.ndarray]:
        """One tangent per argument, as one flat array for each leaf."""
        parts: list[Any] = [None] * (len(self._all) - len(jax.tree.leaves(self.args)))
        is_bare = len(self.args) == 1 and type(tangents) is not tuple
        parts += dense_parts(self.args, (tangents,) if is_bare else tangents)
        return [
            np.zeros_like(leaf.values) if parts[place] is None else parts[place]
            for leaf, place in zip(self.leaves, self._places, strict=True)
        ]

    def __call__(self, floats: Sequence[Any]) -> list[jax.Array]:
        leaves = jax.tree.leaves(self.value(floats))
        return [jnp.asarray(leaf) for leaf in leaves if is_differentiable(leaf)]

    def pull(self, floats: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        """The rule's value, and its cotangent for each leaf."""
        outputs, pullback = jax.vjp(self, list(floats))
        return outputs, pullback(_like(cotangents, outputs))[0]

    def push(self, floats: Sequence[Any], tangents: Sequence[Any]) -> Any:
        """The rule's value, and its tangent."""
        return jax.jvp(self, (list(floats),), (_like(tangents, floats),))


def dense_parts(primal: Any, tangent: Any) -> list[Any]:
    """A tangent as a flat array for each float leaf of `primal`, else None."""
    leaves, treedef = jax.tree.flatten(primal)
    structure: Any = treedef
    parts = structure.flatten_up_to(canonicalize(primal, tangent))
    return [
        to_host(part if is_differentiable(part) else np.zeros_like(leaf))
        if is_differentiable(leaf)
        else None
        for leaf, part in zip(leaves, parts, strict=True)
    ]


def _like(arrays: Sequence[Any], models: Sequence[Any]) -> list[jax.Array]:
    pairs = zip(arrays, models, strict=True)
    return [jnp.asarray(array).astype(model.dtype) for array, model in pairs]
