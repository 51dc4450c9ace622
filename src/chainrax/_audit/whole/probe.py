"""An identity that reports how its arrays move, beside what their derivative claims.

It is a `custom_jvp`, since only JAX knows which arrays it differentiates, and a rule
must meet the same symbolic zeros here as in the program.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from chainrax._audit.recording.selection import Role
from chainrax._audit.recording.tap import tap
from chainrax._audit.whole.readings import Station, Tally
from chainrax._support.leaves import is_inexact, replaced
from chainrax.rules._lowering.linear_primitive import LinearMap

# An element is on a kink if its two differences are apart by this part of their mean,
# and by more than rounding. An array that moves by this part of a step stands still.
_KINKED, _ROUNDING, _STILL = 1e-3, 1e-13, 1e-4
# A cotangent that is this part of its array's is as good as zero.
_FAINT = 1e-6
# A bend of so many steps is a jump.
_JUMP = 100


class Lanes(NamedTuple):
    """A value at the point, and one step to either side. Only `base` is differentiated.

    `up` and `down` are None for a value that does not depend on the point.
    """

    base: Any
    up: Any = None
    down: Any = None

    def filled(self) -> "Lanes":
        """With all three lanes, as a loop's carry needs them."""
        return Lanes(self.base, self.base, self.base) if self.up is None else self

    def held(self, is_held: jax.Array) -> "Lanes":
        """Standing still, if `is_held`."""
        base = jax.lax.stop_gradient(self.base)
        return Lanes(self.base, *(jax.lax.select(is_held, base, x) for x in self[1:]))


class Reach(enum.IntEnum):
    """Which of a rule's motions, or cotangents, are replaced by random ones."""

    NONE = 0
    SILENT = 1  # those that could hide a fault, such as zeros
    ALL = 2


class Knobs(NamedTuple):
    """The settings of one run. They are inputs, so that the replay compiles once.

    Attributes:
        step: How far the inputs move, relative to their size.
        stir: A factor for the random motions, which must add up as the others do.
        holds: Whether values stand still behind a `stop_gradient`, as they are meant
            to. If not, a matrix moves together with its stored factors.
        isolates: Whether each operation is spared the kinks and faults of earlier ones.
        focus: The number of the rule to which the next two apply.
        motions, cotangents: Each a `Reach`.
    """

    step: Any
    stir: Any = 1.0
    holds: Any = True
    isolates: Any = True
    focus: Any = -1
    motions: Any = Reach.NONE
    cotangents: Any = Reach.NONE


class _Reporter:
    """The listener for some arrays of a station, whose numbers start at `first`."""

    alarm: int | None = None
    counts = True

    def __init__(self, tally: Tally, station: Station, first: int) -> None:
        self._add = functools.partial(tally.add, station, first)

    def receive(self, arrays: Sequence[np.ndarray], depth: int) -> None:
        self._add(arrays)

    def differentiate(self, flags: Sequence[bool]) -> None:
        pass


class Probe:
    """Stands at one station, and reports to a tally.

    Args:
        number: That of the operation's rule, for `Knobs.focus`.
    """

    def __init__(self, station: Station, number: int, tally: Tally) -> None:
        self._station, self._number, self._tally = station, number, tally
        self._role = station.operation.role if station.operation else None
        self._is_plain = bool(station.operation and not station.operation.owner)

    def __call__(self, values: Sequence[Lanes], knobs: Knobs) -> list[Lanes]:
        places = [
            place
            for place, value in enumerate(values)
            if value.up is not None and is_inexact(aval := jax.typeof(value.base))
            if aval.size
        ]
        if not places:
            return list(values)
        identity = jax.custom_jvp(self._held)
        identity.defjvp(self._jvp, symbolic_zeros=True)
        return replaced(values, places, identity([values[n] for n in places], knobs))

    def _held(self, values: Sequence[Lanes], knobs: Knobs) -> list[Lanes]:
        """To a rule, what is not differentiated is as if behind a stop_gradient.

        In plain JAX it is a step such as `sign`, whose jump belongs to the function.
        """
        keeps_moving = self._is_plain and self._role is Role.CHECKED
        return [x.held(knobs.holds & (not keeps_moving)) for x in values]

    def _jvp(self, primals: Any, tangents: Any) -> tuple[list[Lanes], list[Lanes]]:
        (values, knobs), changes = primals, tangents[0]
        live = [
            n for n, x in enumerate(changes) if not isinstance(x.base, SymbolicZero)
        ]
        seen = [self._stirred(values[n], knobs) for n in live]
        passed = seen if self._station.is_after else [_smooth(x, knobs) for x in seen]
        parts = [changes[n].base for n in live]
        if self._station.operation is None:
            parts = self._reporting(0, seen, knobs, parts)
        else:
            # One by one, so that JAX drops the unused ones as it does in the program.
            each = zip(live, seen, parts, strict=True)
            parts = [self._reporting(n, [x], knobs, [dx])[0] for n, x, dx in each]
        pairs = zip(live, parts, strict=True)
        return (
            replaced(self._held(values, knobs), live, passed),
            replaced(changes, live, [changes[n]._replace(base=x) for n, x in pairs]),
        )

    def _reporting(
        self, first: int, values: list[Lanes], knobs: Knobs, tangents: list[Any]
    ) -> list[Any]:
        """The tangents, through a map that reports in either mode."""
        residuals, structure = jax.tree.flatten((values, knobs))
        reporter = _Reporter(self._tally, self._station, first)

        def at_residuals(
            function: Callable[..., list[Any]],
        ) -> Callable[..., list[Any]]:
            return lambda saved, given: function(
                reporter, *jax.tree.unflatten(structure, saved), given
            )

        push, pull = at_residuals(self._push), at_residuals(self._pull)
        avals = tuple(map(jax.typeof, tangents))
        linear = LinearMap("probe", push, pull, len(residuals), avals)
        return list(linear(*residuals, *tangents))

    def _stirred(self, value: Lanes, knobs: Knobs) -> Lanes:
        """Give random motion to a rule in focus, and after a flat surrogate."""
        is_surrogate = self._role is Role.SURROGATE and self._station.is_after
        if not (is_surrogate or (self._number >= 0 and not self._station.is_after)):
            return value
        size = _size(value.base)
        step = knobs.step.astype(size.dtype) * jnp.where(size > 0, size, 1)
        is_still = _size(value.up - value.down) < _STILL * step
        is_stirred = (
            is_still if is_surrogate else self._reaches(knobs, knobs.motions, is_still)
        )
        motion = (
            step * knobs.stir.astype(step.dtype) * is_stirred * _noise(value.base)
        ).astype(value.base.dtype)
        return Lanes(value.base, value.up + motion, value.down - motion)

    def _reaches(
        self, knobs: Knobs, reach: jax.Array, is_silent: jax.Array
    ) -> jax.Array:
        is_reached = (reach == Reach.ALL) | ((reach == Reach.SILENT) & is_silent)
        return (knobs.focus == self._number) & is_reached

    def _push(
        self, reporter: _Reporter, values: list[Lanes], knobs: Knobs, tangents: Any
    ) -> list[jax.Array]:
        pairs = list(zip(tangents, values, strict=True))
        tap(
            reporter, [array for tangent, value in pairs for array in (tangent, *value)]
        )
        is_meant = self._role in (Role.SURROGATE, Role.GUARD) and self._station.is_after
        restarts = knobs.isolates | is_meant
        return [
            jnp.where(restarts, _slope(value, knobs), tangent)
            for tangent, value in pairs
        ]

    def _pull(
        self, reporter: _Reporter, values: list[Lanes], knobs: Knobs, cotangents: Any
    ) -> list[Any]:
        if self._number >= 0 and self._station.is_after:
            woken = functools.partial(self._woken, knobs)
            cotangents = [None if x is None else woken(x) for x in cotangents]
        pairs = zip(cotangents, values, strict=True)
        tap(
            reporter,
            [array for x, value in pairs if x is not None for array in (x, *value)],
        )
        return list(cotangents)

    def _woken(self, knobs: Knobs, cotangent: jax.Array) -> jax.Array:
        """Zeros hide any fault, and equal cotangents hide one of their order."""
        size, first = _size(cotangent), cotangent[(0,) * cotangent.ndim]
        is_silent = (abs(cotangent) <= _FAINT * size) | (cotangent == first).all()
        random = (jnp.where(size > 0, size, 1) * _noise(cotangent)).astype(
            cotangent.dtype
        )
        is_woken = self._reaches(knobs, knobs.cotangents, is_silent)
        return jnp.where(is_woken, random, cotangent)


def _slope(value: Lanes, knobs: Knobs) -> jax.Array:
    slope = (value.up - value.down) / (2 * knobs.step).astype(value.base.dtype)
    return jnp.where(jnp.isfinite(slope), slope, 0)


def _smooth(value: Lanes, knobs: Knobs) -> Lanes:
    """Take earlier kinks out of the motion, so that a bend is the operation's own.

    Other elements keep their bits, as the program may test them for equality.
    """
    base, up, down = value
    change, bend = (up - down) / 2, (up + down) / 2 - base
    # The float32 is for half precision, in which these constants would be zero.
    change_size, bend_size, size = (
        abs(x).astype("float32") for x in (change, bend, base)
    )
    is_kinked = knobs.isolates & (bend_size > _KINKED * change_size + _ROUNDING * size)
    # A jump stays: the other side of a special case needs its true values.
    is_kinked &= bend_size < _JUMP * knobs.step * (size + jnp.maximum(_size(base), 1))
    moved = (base + change, up), (base - change, down)
    return Lanes(base, *(jnp.where(is_kinked, *pair) for pair in moved))


def _size(array: jax.Array) -> jax.Array:
    return jnp.nan_to_num(abs(array), posinf=0).mean().astype("float32")


def _noise(like: jax.Array) -> jax.Array:
    """Signs and sizes that look random, and compile much faster than a generator."""
    count = jnp.arange(1, like.size + 1, dtype="float32").reshape(like.shape)
    noise = jnp.sin(count * count + like.size)
    return noise + 1j * jnp.cos(3 * count * count) if jnp.iscomplexobj(like) else noise
