"""What `explain` was asked about, as a function from float arrays to float arrays."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from chainrax._explain.report import listed
from chainrax._support.jax_internals.jaxprs import Jaxpr, uses_refs
from chainrax._support.jax_internals.traces import NEEDS_VALUES
from chainrax._support.leaves import FloatFunction, PyTree, is_array, is_differentiable
from chainrax._support.messages import describe
from chainrax._support.parameters import parameter_keys
from chainrax._support.paths import leaf_paths


@dataclasses.dataclass(frozen=True)
class Subject:
    """A function and the point at which it is differentiated.

    Attributes:
        function: Takes the values of `point`.
        point: The leaves that are differentiated, by path.
        jaxpr: Takes `point` and then `data`. None if it cannot be replayed.
        data: The other float arrays. As inputs they keep their paths, to be named by.
        settings: The paths of the leaves that are state or settings, not parameters.
        notes: What had to be left out.
    """

    function: FloatFunction
    point: dict[str, jax.Array]
    jaxpr: Jaxpr | None
    data: dict[str, jax.Array]
    settings: frozenset[str]
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls, f: Callable[..., PyTree], args: Sequence[PyTree], chosen: Sequence[int]
    ) -> Self:
        """Trace `f`, which is differentiated by the arguments at `chosen`."""
        paths, leaves = leaf_paths(tuple(args), "args"), jax.tree.leaves(tuple(args))
        by_path = dict(zip(paths, leaves, strict=True))
        floats = [path for path in paths if is_differentiable(by_path[path])]
        asked = {path for n in chosen for path in leaf_paths(args[n], f"args[{n}]")}
        moving = [path for path in floats if path in asked]
        data = [p for p in floats if p not in asked and is_array(by_path[p])]

        def arrays(some: Sequence[str]) -> dict[str, jax.Array]:
            return {path: jnp.asarray(by_path[path]) for path in some}

        def function_of(some: set[str]) -> FloatFunction:
            return FloatFunction(f, args, [path in some for path in paths])

        def traced(moving: list[str], data: list[str]) -> Jaxpr:
            order = [*moving, *data]
            flat = function_of(set(order))

            def run(*values: jax.Array) -> list[jax.Array]:
                given = dict(zip(order, values, strict=True))
                return flat([given[path] for path in flat.inputs.pick(paths)])

            return jax.make_jaxpr(run)(*arrays(order).values())

        # Python may read the data, or a model's rate of dropout. So fewer and fewer
        # leaves are traced until it works.
        fields, everything = _python_fields(args), moving
        roles = zip(paths, parameter_keys(tuple(args)), strict=True)
        settings = frozenset(path for path, keys in roles if keys is None)
        moving = [path for path in moving if path not in fields & settings] or moving
        fewer = [path for path in moving if path not in fields]
        attempts = itertools.product([moving, fewer or moving], [data, []])
        distinct = [attempt for attempt, _ in itertools.groupby(attempts)]
        jaxpr, obstacle = None, ""
        for moving, data in distinct:
            try:
                jaxpr = traced(moving, data)
                break
            except Exception as error:
                if (moving, data) == distinct[-1]:
                    if not isinstance(error, NEEDS_VALUES):
                        raise
                    obstacle = _UNTRACEABLE
        if jaxpr is not None and uses_refs(jaxpr.eqns):
            jaxpr, obstacle = None, "uses a mutable Ref, so it cannot be replayed"
        notes = []
        if held := listed(sorted(set(everything) - set(moving), key=paths.index)):
            notes.append(f"These Python floats were held fixed, as settings: {held}.")
        if obstacle:
            notes.append(f"No line is named: the function {obstacle}.")
        flat = function_of(set(moving))
        return cls(flat, arrays(moving), jaxpr, arrays(data), settings, tuple(notes))


_UNTRACEABLE = "needs the values of its arrays in Python, so it cannot be traced"


def _python_fields(args: Sequence[PyTree]) -> set[str]:
    """The paths of the Python numbers that are the fields of a model with weights."""
    pairs = jax.tree.leaves_with_path(tuple(args))
    if not any(is_array(x) and is_differentiable(x) for _, x in pairs):
        return set()
    return {
        "args" + jax.tree_util.keystr(keys)
        for keys, leaf in pairs
        if not is_array(leaf) and isinstance(keys[-1], jax.tree_util.GetAttrKey)
    }


def positions(where: str, argnums: Any, count: int) -> list[int]:
    """The arguments that `argnums` picks, counted from the front."""
    if argnums is None:
        return list(range(count))
    is_many = isinstance(argnums, tuple | list | range)
    given = list(argnums) if is_many else [argnums]
    if not given or any(type(n) is bool or not hasattr(n, "__index__") for n in given):
        raise TypeError(
            f"{where}: argnums must be an integer or a tuple of integers, but is "
            f"{argnums!r}. Leave it out to differentiate every positional argument."
        )
    if not all(-count <= n < count for n in given):
        raise ValueError(
            f"{where}: argnums={argnums!r}, but it got {count} positional "
            f"argument{'s' * (count != 1)}. Count from 0, and pass by position all "
            "that is to be differentiated."
        )
    return sorted({int(n) % count for n in given})


def without_aux(where: str, f: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The first part of a function that returns `(value, aux)`."""

    def first(*args: PyTree) -> PyTree:
        result = f(*args)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"{where}: with has_aux=True the function must return a pair (value, "
                f"aux), but it returned {describe(result)}. Leave has_aux out."
            )
        return result[0]

    return first
