"""One call of a rule, taken apart so that it can be repeated with recorded arrays."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._support import closures
from chainrax._support.jax_internals.traces import is_tracer
from chainrax._support.leaves import Leaf, PyTree, is_array, is_differentiable, split
from chainrax._support.paths import leaf_paths
from chainrax.check import _kinds as kinds
from chainrax.check._kinds import Function, Rule

# How many functions deep a rule's closure is followed.
_CLOSURE_DEPTH = 3
# JAX caches a traced function by its identity, and would miss that its closure changed.
_closure_version = jax.make_user_context(default_value=None)


class Site:
    """All of a call but its arrays. A traced call runs many times from one site.

    The arrays are those of the arguments, and then the tracers in the rule's closure.

    Attributes:
        paths: For each array that the rule owes a derivative, its path, by its number.
        held: The paths of the other float leaves of the positional arguments.
        twins: The paths that repeat an array, each with its first path.
        outputs: The paths of the value's floats.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule, self._x64 = rule, jax.enable_x64.value
        self.paths: dict[int, str] = {}
        self.held: set[str] = set()
        self.twins: dict[str, str] = {}
        self.outputs: list[str] = []

    def take_apart(
        self,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        functions: Sequence[Function],
    ) -> list[Leaf]:
        """Keep what is static, and return the arrays, with keys as their raw data."""
        args, kwargs = kinds.by_position(self.rule, args, kwargs)
        self.held = kinds.without_tangent(self.rule, args)
        leaves = jax.tree.leaves((args, kwargs))
        owed = {
            place: path
            for place, path in enumerate(leaf_paths(args, "args"))
            if is_differentiable(leaves[place]) and path not in self.held
        }
        flags = [n in owed or isinstance(x, jax.Array) for n, x in enumerate(leaves)]
        arrays, self._inputs = split((args, kwargs), flags)
        self.paths = {n: owed[i] for n, i in enumerate(self._inputs.holes) if i in owed}
        first: dict[int, str] = {}
        for number, path in self.paths.items():
            if (
                is_array(arrays[number])
                and first.setdefault(id(arrays[number]), path) != path
            ):
                self.twins[path] = first[id(arrays[number])]
        self._closure = []
        for cell, value in _variables(functions):
            tracers, skeleton = split(_if_pytree(value), is_tracer)
            self._closure.append(
                (cell, skeleton if tracers else None, None if tracers else value)
            )
            arrays += tracers
        self._restorers = list(map(_restorer, arrays))
        self._types = tuple((jax.typeof(x).shape, jax.typeof(x).dtype) for x in arrays)
        return [jax.random.key_data(x) if _is_key(x) else x for x in arrays]

    def signature(self) -> Hashable:
        """Equal for the sites whose calls differ only in the values of their arrays."""
        closure = [value for _, _, value in self._closure]
        static = tuple(map(_fingerprint, [*self._inputs.leaves, *closure]))
        return self._inputs.treedef, self._types, static, tuple(self.twins), self._x64

    def restore(self, arrays: Sequence[np.ndarray]) -> list[Leaf]:
        """Recorded arrays as the kinds of leaf that the rule got."""
        with jax.enable_x64(self._x64):
            return [f(x) for f, x in zip(self._restorers, arrays, strict=True)]

    def arguments(self, leaves: Sequence[Leaf]) -> tuple[tuple[PyTree, ...], PyTree]:
        """The positional and the keyword arguments, with these leaves."""
        return self._inputs.fill(leaves[: len(self._inputs.holes)])

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        """The program's precision, and no strictness that it may have been without."""
        with (
            jax.enable_x64(self._x64),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.transfer_guard("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
            np.errstate(all="ignore"),
        ):
            yield

    @contextlib.contextmanager
    def closure(self, leaves: Sequence[Leaf]) -> Iterator[None]:
        """Give the variables that the rule closes over their values of that call."""
        rest = iter(leaves[len(self._inputs.holes) :])
        with contextlib.ExitStack() as stack:
            for cell, skeleton, value in self._closure:
                if skeleton is not None:
                    value = skeleton.fill([next(rest) for _ in skeleton.holes])
                if cell.cell_contents is not value:
                    stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    stack.enter_context(_closure_version(object()))
                    cell.cell_contents = value
            yield


@dataclasses.dataclass(frozen=True, eq=False)
class Recording:
    """A site, and the arrays that it had once."""

    site: Site
    arrays: Sequence[np.ndarray]

    @functools.cached_property
    def nbytes(self) -> int:
        """The memory that the arrays take."""
        return sum(array.nbytes for array in self.arrays)


def _is_key(leaf: Leaf) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _restorer(leaf: Leaf) -> Callable[[np.ndarray], Leaf]:
    if not isinstance(leaf, jax.Array):
        is_number = not hasattr(leaf, "dtype")
        return lambda array: array.item() if is_number else np.asarray(array)
    if _is_key(leaf):
        return functools.partial(
            jax.random.wrap_key_data, impl=jax.random.key_impl(leaf)
        )
    if jax.typeof(leaf).weak_type and not leaf.shape:
        return lambda array: jnp.asarray(array.item())
    return functools.partial(jnp.asarray, dtype=leaf.dtype)


def _if_pytree(value: object) -> PyTree:
    """A closure may hold anything, such as a dict whose keys cannot be sorted."""
    try:
        jax.tree.structure(value)
    except Exception:
        return None
    return value


def _variables(functions: Sequence[object]) -> list[tuple[types.CellType, Any]]:
    """What some functions close over, and what the functions among that do."""
    found: dict[int, tuple[types.CellType, Any]] = {}
    for _ in range(_CLOSURE_DEPTH):
        new = {
            id(cell): (cell, value)
            for function in functions
            for _, cell, value in closures.variables(function)
            if id(cell) not in found
        }
        found |= new
        functions = [
            inner
            for _, value in new.values()
            for inner in (value if isinstance(value, tuple) else [value])
        ]
    return list(found.values())


def _fingerprint(value: object) -> object:
    """The same for a function or a rule that is defined anew for each call."""
    if isinstance(value, types.FunctionType):
        return value.__code__
    if isinstance(value, np.ndarray | jax.Array):
        is_small = value.size <= 64 and not (is_tracer(value) or _is_key(value))
        return np.asarray(value).tobytes() if is_small else id(value)
    if kinds.is_rule(value):
        return type(value)
    try:
        hash(value)
    except TypeError:
        return type(value)
    return type(value), value
