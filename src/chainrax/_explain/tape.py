"""The record of a replay: every value, and the operations between the values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from chainrax._explain.place import Place
from chainrax._support.leaves import is_inexact, norm

MATRIX_PRODUCTS = ("dot_general", "conv_general_dilated")

Run: TypeAlias = Callable[[Sequence[jax.Array]], Sequence[jax.Array]]
Pull: TypeAlias = Callable[
    [Sequence[jax.Array], Sequence[jax.Array | None], tuple[bool, ...]],
    Sequence[jax.Array | None],
]
"""Takes an operation's inputs, its outputs' cotangents, and which inputs vary.

It returns a cotangent for each input. None is a zero that makes no NaN of an infinity.
"""


@dataclasses.dataclass(eq=False)
class Node:
    """A value of either pass.

    Attributes:
        varies: Whether it depends on the arguments in a way that has a derivative.
        path: For a leaf of the arguments, its path.
        users: The operations that take it.
        cotangent: All that has been pulled back to it.
    """

    value: Any
    varies: bool = False
    path: str | None = None
    users: "list[Operation]" = dataclasses.field(default_factory=list)
    cotangent: "Node | None" = None

    @property
    def floats(self) -> np.ndarray:
        """The value on the host, or a zero if it is not of a float type."""
        return np.asarray(self.value) if is_inexact(self.value) else np.zeros(())

    @functools.cached_property
    def is_finite(self) -> bool:
        """Whether it holds no NaN and no infinity."""
        return bool(np.isfinite(self.floats).all())

    @functools.cached_property
    def norm(self) -> float:
        """Its Euclidean norm."""
        return norm(self.floats)

    @functools.cached_property
    def is_zero(self) -> bool:
        """Whether it is all zeros."""
        return not self.floats.any()


@dataclasses.dataclass(eq=False)
class Operation:
    """A computation that has run, and can run again on other inputs.

    Attributes:
        number: How many operations ran before it.
        is_closed: Whether it stands for a loop, a turn or a rule that could be opened.
        derivative_of: If it is the pullback of one call as a whole, that call. Its
            inputs are then the call's, followed by the cotangents.
    """

    number: int
    place: Place
    run: Run
    inputs: list[Node]
    outputs: list[Node]
    is_backward: bool
    is_closed: bool = False
    derivative_of: "Segment | None" = None


@dataclasses.dataclass(eq=False)
class Segment:
    """A part of the forward pass that is differentiated in one piece.

    Attributes:
        received: The cotangent of each output, once the backward pass has been here.
        pulled: The cotangent that it gave to each input.
    """

    place: Place
    pull: Pull
    inputs: list[Node]
    outputs: list[Node]
    is_closed: bool = False
    received: list[Node] = dataclasses.field(default_factory=list)
    pulled: list[Node | None] = dataclasses.field(default_factory=list)


class Tape:
    """What a replay has done so far.

    Attributes:
        operations: Of both passes, in the order in which they ran.
        calls: What the backward pass goes through, in the order of the forward pass.
        given: The values that no operation made: arguments and constants.
        results: The float leaves of the function's value.
        is_backward: Whether the backward pass has begun.
    """

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.calls: list[Segment] = []
        self.given: list[Node] = []
        self.results: list[Node] = []
        self.is_backward = False

    @property
    def arguments(self) -> list[Node]:
        """The float leaves of the arguments, whether differentiated or not."""
        return [node for node in self.given if node.path]

    def give(self, value: Any, path: str | None = None, varies: bool = False) -> Node:
        """Add a constant, or with its path an argument."""
        self.given.append(Node(value, varies, path))
        return self.given[-1]

    def record(
        self,
        place: Place,
        run: Run,
        inputs: Sequence[Node],
        values: Sequence[jax.Array] | None = None,
        **details: Any,
    ) -> list[Node]:
        """Add an operation. It is run, unless its `values` are known."""
        if values is None:
            values = run([node.value for node in inputs])
        outputs = [Node(value) for value in values]
        number = len(self.operations)
        operation = Operation(
            number, place, run, list(inputs), outputs, self.is_backward, **details
        )
        self.operations.append(operation)
        for node in inputs:
            node.users.append(operation)
        return outputs
