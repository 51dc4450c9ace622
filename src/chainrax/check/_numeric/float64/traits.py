"""What widening learns about a function, and what an experiment may change in it."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from chainrax.check._numeric.tolerances import DOUBLE


@dataclasses.dataclass
class Traits:
    """What a function has inside.

    Attributes:
        eps: The spacing of the coarsest precision that could not be widened.
        constants_eps: The same for its constants, which were rounded when traced.
        narrowest: The narrowest type to which it casts a value down, if any.
        opaque: Whether it runs code that JAX cannot see.
        has_raised: Whether such code raised in the latest evaluation.
        operations: The names of its primitives.
        comparisons: How often it compares floats.
        adapts_steps: Whether a while loop takes a power, as step size control does.
        scalars: Its scalar constants, each with its place in `Changes.factors`.
        phases: Its complex decompositions, each with its place in `Changes.phases`.
    """

    eps: float = DOUBLE
    constants_eps: float = DOUBLE
    narrowest: np.dtype | None = None
    opaque: bool = False
    has_raised: bool = False
    operations: set[str] = dataclasses.field(default_factory=set)
    comparisons: int = 0
    adapts_steps: bool = False
    scalars: dict[float, int] = dataclasses.field(default_factory=dict)
    phases: dict[int, slice] = dataclasses.field(default_factory=dict)

    @property
    def loops(self) -> bool:
        """Whether it has a while loop, and so may stop at a tolerance."""
        return "while" in self.operations

    @property
    def phase_count(self) -> int:
        return max((place.stop for place in self.phases.values()), default=0)

    def no_changes(self) -> "Changes":
        return Changes(
            np.ones(len(self.scalars)), 0.0, np.zeros(self.phase_count), False
        )


class Changes(NamedTuple):
    """Changes inside a widened function. They are inputs, so it compiles only once.

    Attributes:
        factors: A factor for each scalar constant.
        rounding: Unless zero, picks another rounding of the constants at random.
        phases: An angle by which to turn each complex eigenvector or singular vector.
        by_quantile: Whether to draw gamma variates by inverting their distribution.
    """

    factors: np.ndarray
    rounding: ArrayLike
    phases: np.ndarray
    by_quantile: ArrayLike
