"""What widening learns about a function, and what an experiment may change in it."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from chainrax.check._numeric.tolerances import DOUBLE

DRAWING = {"random_bits", "random_gamma"}
"""The operations that take a key first, and make numbers of it."""


@dataclasses.dataclass
class Traits:
    """What a function has inside.

    Attributes:
        eps: The spacing of the coarsest precision that could not be widened.
        constants_eps: The same for its constants, which were rounded when traced.
        kernel_eps: The same for the constants inside Pallas kernels.
        narrowest: The narrowest type to which it casts a value down, if any.
        opaque: Whether it runs code that JAX cannot see.
        is_stand_in: Whether other code runs here than the user's own call does.
        has_raised: Whether such code raised in the latest evaluation.
        operations: The names of its primitives.
        comparisons: How often it compares floats.
        adapts_steps: Whether a while loop takes a power, as step size control does.
        repeats: Whether it has a loop of a fixed length that only updates its state.
        scalars: Its scalar constants, each with its place in `Changes.factors`.
        phases: Its complex decompositions, each with its place in `Changes.phases`.
    """

    eps: float = DOUBLE
    constants_eps: float = DOUBLE
    kernel_eps: float = DOUBLE
    narrowest: np.dtype | None = None
    opaque: bool = False
    is_stand_in: bool = False
    has_raised: bool = False
    operations: set[str] = dataclasses.field(default_factory=set)
    comparisons: int = 0
    adapts_steps: bool = False
    repeats: bool = False
    scalars: dict[float, int] = dataclasses.field(default_factory=dict)
    phases: dict[int, slice] = dataclasses.field(default_factory=dict)

    @property
    def loops(self) -> bool:
        """Whether it has a while loop, and so may stop at a tolerance."""
        return "while" in self.operations

    @property
    def draws(self) -> bool:
        """Whether it makes random numbers from a key."""
        return bool(self.operations & DRAWING)

    @property
    def phase_count(self) -> int:
        return max((place.stop for place in self.phases.values()), default=0)

    def no_changes(self) -> "Changes":
        return Changes(
            np.ones(len(self.scalars)),
            0.0,
            np.zeros(self.phase_count),
            False,
            np.uint32(0),
            np.int32(1),
        )


class Changes(NamedTuple):
    """Changes inside a widened function. They are inputs, so it compiles only once.

    Attributes:
        factors: A factor for each scalar constant.
        rounding: Unless zero, picks another rounding of the constants at random.
        phases: An angle by which to turn each complex eigenvector or singular vector.
        by_quantile: Whether to draw gamma variates by inverting their distribution.
        salt: Unless zero, changes every key from which numbers are drawn.
        turns: How many times over each loop of a fixed length runs.
    """

    factors: np.ndarray
    rounding: ArrayLike
    phases: np.ndarray
    by_quantile: ArrayLike
    salt: ArrayLike
    turns: ArrayLike
