"""One call of a rule, taken apart so that it can be repeated with recorded arrays."""

import contextlib
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from chainrax._audit.recording.operands import Origin, Signature
from chainrax._audit.recording.settings import fingerprint, snapshot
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


class Site(Origin):
    """The arrays are those of the arguments, and then the tracers in the closure.

    Attributes:
        held: The paths of the other float leaves of the positional arguments.
        twins: The paths that repeat an array, each with its first path.
        outputs: The paths of the value's floats.
    """

    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule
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
        self._inputs.leaves[:] = map(snapshot, self._inputs.leaves)
        self._functions = functions
        return self._operands(arrays)

    def signature(self) -> Signature:
        """Equal for the sites whose calls differ only in the values of their arrays."""
        settings = [*self._inputs.leaves, *self._functions]
        kind, numbers = fingerprint(settings, self._inputs.treedef)
        return Signature(kind, numbers, (self._types, tuple(self.twins), self._x64))

    def arguments(self, leaves: Sequence[Leaf]) -> tuple[tuple[PyTree, ...], PyTree]:
        """The positional and the keyword arguments, with these leaves."""
        return self._inputs.fill(leaves[: len(self._inputs.holes)])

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
