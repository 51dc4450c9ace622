"""What a check is about: a function of its float leaves, a point, and the value."""

import copy
import functools
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import (
    FloatFunction,
    PyTree,
    is_differentiable,
    replaced,
    split,
)
from chainrax._support.messages import describe, first_line, is_out_of_memory
from chainrax._support.parameters import frozen_leaves
from chainrax._support.paths import Patterns, leaf_paths, matching
from chainrax._support.validation import choice
from chainrax.check._blocks import moved_out
from chainrax.check._vectors import Arrays, Vectors, joined, to_vector
from chainrax.rules import CustomRule, ProjectTo, RuleError, ZeroTangent, canonicalize

Projector = Callable[[Any], Any]


def run_once(function: Callable[..., Any], *args: PyTree) -> Any:
    """Call under jit. For one call, optimising would take longer than it saves."""
    options = {"xla_backend_optimization_level": 0}
    results = jax.block_until_ready(jax.jit(function, compiler_options=options)(*args))
    return jax.tree.map(moved_out, results)


class UnfitReference(ValueError):
    """The reference cannot stand for the function, which is no fault of the rule."""


class Options(NamedTuple):
    """See `check_rrule`."""

    reverse: bool
    seed: int
    cotangent: PyTree
    directions: PyTree
    rtol: float | None
    atol: float
    order: int
    curves: bool
    special: bool
    structure: PyTree

    def validate(self, where: str) -> None:
        """Refuse the values that no check could use."""
        choice(where, "order", self.order, (1, 2))
        if isinstance(kind := self.structure, type):
            raise TypeError(
                f"{where}: structure must be a projector, but is the class "
                f"{kind.__name__}. Write structure={kind.__name__}(), with parentheses."
            )
        rtol = 0 if self.rtol is None else self.rtol
        for name, x in ("rtol", rtol), ("atol", self.atol):
            if not (hasattr(x, "__float__") and np.ndim(x) == 0 and x >= 0):
                raise ValueError(
                    f"{where}: {name} must be a number from 0 up, but is {describe(x)}."
                )
        if not isinstance(self.seed, int | np.integer) or self.seed < 0:
            raise ValueError(
                f"{where}: seed must be an integer from 0 up, but is "
                f"{describe(self.seed)}."
            )


class FloatLeaf(NamedTuple):
    """A leaf that the check moves. `values` holds it as a vector."""

    number: int
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    values: np.ndarray
    is_python_number: bool


class Primal(NamedTuple):
    """The function's value at the point.

    Attributes:
        outputs: Its float arrays.
        paths: Their paths.
        outline: The whole value, with stand-ins for its leaves.
        run: The function, under jit if it works there.
        traces: Whether the function works under jit.
    """

    outputs: Arrays
    paths: list[str]
    outline: PyTree
    run: Callable[[Arrays], Arrays]
    traces: bool

    def vector(self) -> np.ndarray:
        return joined(list(map(to_vector, self.outputs)))

    def types_only(self) -> "Primal":
        """The same, with outputs that take no memory."""
        return self._replace(outputs=list(map(_stand_in, self.outputs)))


class Problem:
    """A call as a function from a list of float arrays to a list of float arrays.

    A callable pytree, or the owner of a method, is perturbed too, as `self`. Left alone
    are the leaves that are `fixed` or frozen.

    Attributes:
        function: The call, which is differentiated by its rule.
        reference: What finite differences are taken of in its place, if anything.
    """

    def __init__(
        self,
        where: str,
        f: Callable[..., PyTree],
        args: tuple[PyTree, ...],
        kwargs: Mapping[str, Any],
        fixed: Patterns,
        reference: Callable[..., PyTree] | None = None,
    ) -> None:
        self.where, self.kwargs, self.args = where, kwargs, args
        self._reference = reference
        method = f.__func__ if isinstance(f, types.MethodType) else None
        owner = f.__self__ if isinstance(f, types.MethodType) else f
        self.rule: Any = method or f
        self.rule_args = (owner, *args) if method else args

        def call(owner: Any, args: tuple[PyTree, ...]) -> PyTree:
            return method(owner, *args, **kwargs) if method else owner(*args, **kwargs)

        self._call, self.roots = call, {"self": owner, "args": args}
        leaves = jax.tree.leaves((owner, args))
        self._paths = leaf_paths(owner, "self") + leaf_paths(args, "args")
        if any(map(is_tracer, leaves)):
            raise TypeError(
                f"{where} needs concrete arguments, but got a tracer. Call it outside "
                "jit, grad and vmap."
            )
        floats = np.array(list(map(is_differentiable, leaves)), bool)
        frozen = floats & np.array(frozen_leaves((owner, args)), bool)
        held = floats & (
            matching(where, "fixed", fixed, self.roots) if fixed else False
        )
        of_owner = np.arange(len(leaves)) < len(jax.tree.leaves(owner))
        unshared = floats & of_owner & (reference is not None)
        self.fixed_paths, self.frozen_paths, self.unshared_paths = (
            [self._paths[n] for n in np.flatnonzero(flags)]
            for flags in (held, frozen, unshared)
        )
        self._move(list(floats & ~frozen & ~held & ~unshared))

    def _move(self, flags: list[bool]) -> None:
        roots, plain, kwargs = tuple(self.roots.values()), self._reference, self.kwargs
        self.function = FloatFunction(self._call, roots, flags)
        self.reference: FloatFunction | None = None
        if plain is not None:
            self.reference = FloatFunction(
                lambda _, x: plain(*x, **kwargs), roots, flags
            )
        self._inputs = self.function.inputs
        self.point = list(map(jnp.asarray, self.function.point))
        parts = zip(self._inputs.holes, self.function.point, self.point, strict=True)
        self.leaves = [
            FloatLeaf(
                n,
                self._paths[place],
                x.shape,
                x.dtype,
                to_vector(x),
                type(given) in (float, complex),
            )
            for n, (place, given, x) in enumerate(parts)
        ]

    def without(self, paths: Sequence[str]) -> "Problem":
        """The problem with some more leaves left alone."""
        other, holes = copy.copy(self), set(self._inputs.holes)
        other._move([n in holes and p not in paths for n, p in enumerate(self._paths)])
        return other

    def at(self, point: Vectors) -> "Problem":
        """The same function at another point."""
        other, pairs = copy.copy(self), list(zip(self.leaves, point, strict=True))
        other.leaves = [leaf._replace(values=vector) for leaf, vector in pairs]
        other.point = [
            jax.lax.full_like(old, 0) + vector.reshape(leaf.shape).astype(leaf.dtype)
            for old, (leaf, vector) in zip(self.point, pairs, strict=True)
        ]
        return other

    def projectors(self, structure: PyTree) -> list[Projector | None]:
        """The projector of each leaf. A lone one goes to the leaves that it fits."""
        if callable(structure) and jax.tree_util.all_leaves([structure]):
            found: list[Projector | None] = []
            errors = []
            for x in self.point:
                try:
                    jax.eval_shape(project := ProjectTo(x, structure=structure), x)
                except RuleError as error:
                    errors.append(error)
                    project = None
                found.append(project)
            if errors and not any(found):
                raise errors[0]
            return found
        is_bare = len(self.args) == 1 and type(structure) is not tuple
        project = ProjectTo(self.args, structure=(structure,) if is_bare else structure)
        _, floats = split(self.args, is_differentiable)
        of_owner = len(self._paths) - len(floats.leaves)

        def of_leaf(place: int, x: jax.Array) -> jax.Array:
            parts = replaced([ZeroTangent()] * len(floats.leaves), [place], [x])
            return floats.treedef.flatten_up_to(
                project(floats.treedef.unflatten(parts))
            )[place]

        return [
            functools.partial(of_leaf, place - of_owner) if place >= of_owner else None
            for place in self._inputs.holes
        ]

    def projected(self, projectors: Sequence[Projector | None]) -> "Problem":
        """The problem in which each leaf moves only as its projector allows."""
        rests = {}
        for n, (project, x) in enumerate(zip(projectors, self.point, strict=True)):
            if project is not None:
                rests[n] = jnp.where(x == (part := project(x)), 0, x - part)

        def confined(function: FloatFunction) -> FloatFunction:
            def call(floats: Arrays) -> PyTree:
                moved = [projectors[n](floats[n]) + rest for n, rest in rests.items()]  # type: ignore[misc]
                return function.value(replaced(floats, rests, moved))

            return FloatFunction(call, (self.point,))

        other = copy.copy(self)
        other.function = confined(self.function)
        other.reference = self.reference and confined(self.reference)
        return other

    def evaluate(self) -> Primal:
        """Call the function. An error in it is the caller's, not the rule's."""
        outlines: list[PyTree] = []

        def outputs_at(floats: Arrays) -> list[jax.Array]:
            value = self.function.value(list(floats))
            outlines[:] = [jax.tree.map(_stand_in, value)]
            return list(map(jnp.asarray, split(value, is_differentiable)[0]))

        run: Callable[[Arrays], Arrays] = jax.jit(outputs_at)
        try:
            outputs = run_once(run, self.point)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            outputs = jax.block_until_ready((run := outputs_at)(self.point))
        _, rest = split(outline := outlines[-1], is_differentiable)
        paths = rest.pick(leaf_paths(outline, "output"))
        return Primal(list(outputs), paths, outline, run, run is not outputs_at)

    def evaluate_reference(self, primal: Primal) -> Primal:
        """Call the reference, whose outputs must be shaped like the function's."""
        if self.reference is None:
            return primal
        try:
            other = self.with_function(self.reference.value).evaluate()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise UnfitReference(
                f"{self.where}: the reference must take the function's arguments, but "
                f"raised {first_line(error)}"
            ) from error
        if [y.shape for y in other.outputs] != [y.shape for y in primal.outputs]:
            own, given = (
                ", ".join(map(describe, x.outputs)) or "no float"
                for x in (primal, other)
            )
            raise UnfitReference(
                f"{self.where}: the reference must return floats of the shapes that "
                f"the function returns, {own}, but returns {given}."
            )
        return other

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
        other.reference = None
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
        tangents = (tangents,) if is_bare else tangents
        parts = tangent_vectors(self.where, "directions", "args", self.args, tangents)
        of_owner = [None] * (len(self._inputs.leaves) - len(parts))
        return [
            np.zeros_like(leaf.values) if part is None else part
            for leaf, part in zip(
                self.leaves, self._inputs.pick(of_owner + parts), strict=True
            )
        ]


def tangent_vectors(
    where: str, option: str, root: str, primal: PyTree, tangent: PyTree
) -> list[Any]:
    """The tangent that `option` gives, as a vector for each float leaf, else None."""
    leaves, treedef = jax.tree.flatten(primal)
    try:
        parts = treedef.flatten_up_to(canonicalize(primal, tangent))  # type: ignore[attr-defined]
    except RuleError as error:
        path = root + error.path.removeprefix("primal")
        reason = str(error).partition(": ")[2].replace(error.path or path, path, 1)
        raise RuleError(f"{where}: in {option}=, {reason}", path=path) from None
    for path, part in zip(leaf_paths(primal, root), parts, strict=True):
        if is_differentiable(part) and not np.isfinite(to_vector(part)).all():
            raise ValueError(
                f"{where}: in {option}=, the tangent for {path} must be finite, but "
                "holds a NaN or an infinity. Give zeros for what is to be left out."
            )
    return [
        to_vector(part if is_differentiable(part) else np.zeros_like(leaf))
        if is_differentiable(leaf)
        else None
        for leaf, part in zip(leaves, parts, strict=True)
    ]


def _like(arrays: Arrays, models: Arrays) -> list[jax.Array]:
    pairs = zip(arrays, models, strict=True)
    return [jnp.asarray(array).astype(model.dtype) for array, model in pairs]


def _stand_in(leaf: Any) -> Any:
    """A concrete leaf of the same type, without memory of its own."""
    if is_differentiable(leaf):
        return np.broadcast_to(np.zeros((), jax.typeof(leaf).dtype), np.shape(leaf))
    return 0
