"""The compiled replay of one gradient, in double precision, and one run of it."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from chainrax._audit.recording.gradient_site import GradientSite
from chainrax._audit.recording.selection import Selection
from chainrax._audit.whole.lanes import Probed
from chainrax._audit.whole.operations import Operation
from chainrax._audit.whole.probe import Knobs, Lanes
from chainrax._audit.whole.readings import Reading, Tally
from chainrax._support.jax_internals import jaxprs
from chainrax._support.jax_internals.jaxprs import Equation, Jaxpr
from chainrax._support.leaves import Leaf, is_inexact
from chainrax.check._numeric.float64.widen import Widener
from chainrax.check._vectors import widest

# The replay holds each float as a double, in three lanes. XLA frees or fuses enough of
# them to make up for the cotangents.
_BYTES_PER_ELEMENT = 8 * 3
# Each program runs a few dozen times at most, so compiling is what takes the time.
_COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}


class Run(NamedTuple):
    """What one run shows.

    Attributes:
        whole: The reading of the function.
        rest: That of its operations that are not watched.
        largest: The largest element of the derivative. NaN if any is.
    """

    operations: dict[Operation, Reading]
    whole: Reading
    rest: Reading
    values: list[np.ndarray]
    largest: float

    def of(self, operation: Operation | None) -> Reading:
        """A silent reading if no derivative passed it, and for None the whole's."""
        return self.operations.get(operation, Reading()) if operation else self.whole


class Trial:
    """Differentiates a replay as the program did, while its probes report.

    Args:
        jaxpr: The replay.
        given: Inputs of the types that it takes.
        everything: As for `Probed`.
    """

    def __init__(
        self,
        site: GradientSite,
        jaxpr: Jaxpr,
        given: Sequence[Leaf],
        selection: Selection,
        *,
        everything: bool,
    ) -> None:
        self._tally = Tally(reverse=site.reverse)
        self.probed = Probed(jaxpr, selection, self._tally, everything=everything)
        self.outputs = [jnp.zeros(x.shape, x.dtype) for x in jaxpr.out_avals]
        self.moving, self.reverse = len(site.paths), site.reverse
        motions = given[: self.moving]
        inputs, self._structure = jax.tree.flatten(
            (
                list(given),
                list(motions),
                self.outputs,
                _as_arrays(Knobs(1.0), "float32"),
            )
        )
        widener = Widener(site.transcript.closed(self._differentiate, inputs))
        self._traits = widener.traits
        self._run = jax.jit(widener, compiler_options=_COMPILER_OPTIONS)
        with _doubles():  # Tracing finds how precise it can be.
            self._run.trace(list(map(_widened, inputs)))

    @property
    def eps(self) -> float:
        """The spacing of the coarsest precision that could not be widened."""
        return self._traits.eps

    def _differentiate(self, *inputs: Any) -> list[jax.Array]:
        given, motions, cotangents, knobs = jax.tree.unflatten(self._structure, inputs)
        point, constants = given[: len(motions)], given[len(motions) :]
        steps = [knobs.step.astype(x.dtype) * x for x in motions]
        ups = [x + step for x, step in zip(point, steps, strict=True)]
        downs = [x - step for x, step in zip(point, steps, strict=True)]

        def function(*bases: jax.Array) -> list[jax.Array]:
            lanes = [*map(Lanes, bases, ups, downs), *map(Lanes, constants)]
            return [result.base for result in self.probed(lanes, knobs)]

        if self.reverse:
            values, pullback = jax.vjp(function, *point)
            return [*values, *pullback(cotangents)]
        values, tangents = jax.jvp(function, point, motions)
        return [*values, *tangents]

    def __call__(
        self,
        given: Sequence[Leaf],
        motions: Sequence[np.ndarray],
        cotangents: Sequence[np.ndarray],
        knobs: Knobs,
    ) -> Run:
        """Move the first of `given` along `motions`."""
        self._tally.start(knobs.step, self.eps)
        self._traits.has_raised = False
        with _doubles():
            inputs = [*given, *motions, *cotangents, *_as_arrays(knobs, "float64")]
            results = jax.block_until_ready(self._run(list(map(_widened, inputs))))
            jax.effects_barrier()
        readings, rest = self._tally.readings(), self._tally.rest()
        # If a callback refused a neighbour, or no probe reported, nothing is known.
        if self._traits.has_raised or None not in readings:
            readings, rest = {}, Reading(claimed=math.nan)
        return Run(
            {x: reading for x, reading in readings.items() if x},
            readings.get(None, rest),
            rest,
            list(map(np.asarray, results[: len(self.outputs)])),
            self._tally.largest if readings else 0.0,
        )


def _as_arrays(knobs: Knobs, dtype: str) -> Knobs:
    dtypes: tuple[Any, ...] = dtype, dtype, bool, bool, np.int32, np.int32, np.int32
    return Knobs(*(np.asarray(x, kind) for x, kind in zip(knobs, dtypes, strict=True)))


def _widened(leaf: Any) -> Any:
    if not hasattr(leaf, "dtype"):
        leaf = np.asarray(leaf)
    return np.asarray(leaf).astype(widest(leaf.dtype)) if is_inexact(leaf) else leaf


@contextlib.contextmanager
def _doubles() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


def lack_of_memory(jaxpr: Jaxpr) -> str:
    """Why a replay would not fit into half of this machine's memory, or ""."""
    needed = _BYTES_PER_ELEMENT * sum(map(_elements, jaxpr.eqns))
    if not hasattr(os, "sysconf") or needed < _memory() / 2:
        return ""
    return (
        f"it is too large to check whole: that would take about {needed / 1e9:.0f} GB. "
        "Audit a smaller model or batch."
    )


def _memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _elements(eqn: Equation) -> int:
    """How many an equation makes. The backward pass keeps those of each turn."""
    inner = sum(map(_elements, jaxprs.inner_equations(eqn)))
    own = sum(math.prod(getattr(x.aval, "shape", ())) for x in eqn.outvars)
    return inner * (eqn.params["length"] if eqn.primitive.name == "scan" else 1) or own
