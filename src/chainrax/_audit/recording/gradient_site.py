"""One derivative that a program takes, kept so that it can be taken again."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from chainrax._audit.recording.operands import Origin, Signature
from chainrax._support import closures
from chainrax._support.jax_internals.surroundings import Surroundings
from chainrax._support.jax_internals.transcript import Transcript
from chainrax._support.leaves import Leaf, PyTree, is_differentiable
from chainrax._support.paths import leaf_names
from chainrax.check import _kinds as kinds
from chainrax.check._kinds import Definition, Function

# Wrappers are peeled off a differentiated function so many times at most.
_WRAPPERS = 8


class GradientSite(Origin):
    """The arrays are those of the transcript, then its values, and then the alarm.

    Attributes:
        reverse: Whether the program uses reverse mode.
        surroundings: The mesh and the named axes that a replay needs.
        count: How many arrays the transcript takes.
    """

    def __init__(self, primals: Sequence[PyTree], *, reverse: bool) -> None:
        super().__init__()
        self.transcript, self.reverse = Transcript(), reverse
        self._names = leaf_names(tuple(primals), "args")

    def take_operands(self, gradient: PyTree) -> list[Leaf]:
        """The arrays. The alarm says that the value is finite and the gradient NaN."""
        transcript = self.transcript
        self.paths = dict(enumerate(self._names[n] for n in transcript.moving))
        self.count = len(transcript.given)
        self.surroundings = Surroundings(list(map(jax.typeof, transcript.given)))
        arrays = [*transcript.given, *transcript.values]
        slopes = list(filter(is_differentiable, jax.tree.leaves(gradient)))
        if slopes and transcript.values:
            self.alarm = len(arrays)
            arrays.append(_is_nan_alone(transcript.values[0], slopes))
        transcript.given, transcript.values = [], []
        return self._operands(arrays)

    def signature(self) -> Signature:
        """Functions of the same operations are of one kind."""
        kind = self.transcript.operations(), self.reverse
        return Signature(kind, None, (self._types, self._x64))


@jax.jit
def _is_nan_alone(value: jax.Array, slopes: Sequence[jax.Array]) -> jax.Array:
    flags = [jnp.isnan(slope).any() for slope in slopes]
    return jnp.isfinite(value).all() & functools.reduce(jnp.logical_or, flags)


def definition_of(function: Function) -> Definition:
    """Where the differentiated function was written, inside JAX's wrappers."""
    for _ in range(_WRAPPERS):
        function = kinds.as_written(function)
        inner = next(filter(callable, closures.held(function)), None)
        if inner is None or not kinds.module_of(function).startswith("jax._src.api"):
            break
        function = inner
    return Definition.of(None, [function, function])
