"""The sampler in the user's words: points, degrees and fills, not primitives.

It reads the plan that the sampler's equation carries, and imports nothing of `interp`.
"""

import dataclasses
from typing import Any, Self

import numpy as np

from chainrax._explain.tape import Node, Operation, Segment, Tape

_GATHER = "chainrax_gather"
# The extrapolations that give every point beyond an end the same value.
_LEVEL = ("fill", "flat")


@dataclasses.dataclass(frozen=True)
class _Sampling:
    """One gather.

    Attributes:
        axes: The sampler's `Axis` for each coordinate of a point.
        operands: By the sampler's names: "coords", "data", "fill".
    """

    axes: list[Any]
    operands: dict[str, Node]

    @classmethod
    def of(cls, operation: Operation | Segment) -> Self | None:
        eqn = operation.place.eqn
        if eqn.primitive.name != _GATHER:
            return None
        plan = eqn.params["plan"]
        # A pullback's inputs go on with the cotangents.
        operands = dict(zip(eqn.params["names"], operation.inputs, strict=False))
        return cls([plan.all_axes[k] for k in plan.columns], operands)

    def _indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Each point as indices into the user's samples, and the last such indices."""
        coords = np.asarray(self.operands["coords"].value, np.float64)
        shift, scale, offset = np.array([axis.affine for axis in self.axes]).T
        # The margin that some extrapolations add to the data shows as a plain shift.
        widths = np.array([axis.width for axis in self.axes])
        margin = np.where((scale == 1) & (offset == 0) & (shift >= widths), shift, 0)
        last = np.array([axis.size - 1 for axis in self.axes]) - 2 * margin
        return (coords + shift) * scale + offset - margin, last

    def outside(self, *, is_clamped: bool = False) -> np.ndarray:
        """Which coordinates of which points lie where the extrapolation is level."""
        indices, last = self._indices()
        if is_clamped:
            return (indices <= 0) | (indices >= last)
        is_level = np.array([axis.extrapolate in _LEVEL for axis in self.axes])
        return ((indices < 0) | (indices > last)) & is_level

    def example(self, outside: np.ndarray) -> str:
        """Where the first of the coordinates that are `outside` lies."""
        indices, last = self._indices()
        *point, k = np.argwhere(outside)[0]
        return (
            f"coordinate {k} falls on index {indices[*point, k]:.6g}, and the samples "
            f"run from 0 to {last[k]:.0f}"
        )


def _next_sampling(call: Segment) -> _Sampling | None:
    """The gather to which the sampler's own preparation of the points leads."""
    waiting, seen = list(call.outputs), set(call.outputs)
    for node in waiting:
        for user in node.users:
            if user.is_backward or not user.place.sampler_function():
                continue
            if sampling := _Sampling.of(user):
                return sampling
            waiting += [output for output in user.outputs if output not in seen]
            seen.update(user.outputs)
    return None


def why_zero(call: Segment, starved: Node) -> str | None:
    """Why a call inside the sampler gives `starved` zeros. None for other calls."""
    if not call.place.sampler_function():
        return None
    own = _Sampling.of(call)
    sampling = own or _next_sampling(call)
    if sampling is None:
        return "It is level at every point: outside the data, or at degree 0."
    if own and starved is own.operands.get("fill"):
        return "No point reads the fill."
    is_data = own is not None and starved is own.operands.get("data")
    if not is_data and all(axis.width == 1 for axis in sampling.axes):
        return (
            "Degree 0 reads the nearest sample, and so has no slope. Use degree 1 or "
            "more to move the points."
        )
    outside = sampling.outside(is_clamped=own is None)
    points = outside.any(-1)
    if points.all():
        who = "The point is" if points.size == 1 else f"All {points.size} points are"
        example = f": {sampling.example(outside)}" if own else ""
        return (
            f"{who} outside the data{example}. The extrapolation is level there. Check "
            "the unit and the order of the coordinates."
        )
    if is_data:
        return None
    if points.any():
        return (
            f"Of {points.size} points, {points.sum()} are outside the data, and the "
            "data is level around the others."
        )
    return "The points are inside the data, but it is level around each of them."


def why_not_finite(tape: Tape, operation: Operation) -> str | None:
    """Words for a bad value from an operation of the sampler, if it is the fill."""
    if operation.is_backward or not operation.place.sampler_function():
        return None
    # Some extrapolations put the fill in just before or after the gather.
    nearest = sorted(tape.operations, key=lambda op: abs(op.number - operation.number))
    sampling = next(filter(None, map(_Sampling.of, nearest)), None)
    if sampling is None:
        return None
    others = (x for name, x in sampling.operands.items() if name != "fill")
    if not (all(x.is_finite for x in others) and (outside := sampling.outside()).any()):
        return None
    return (
        f"A point is outside the data, and so gets the fill: "
        f"{sampling.example(outside)}. Give a finite fill, or another extrapolation."
    )
