"""What `explain` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from chainrax._support.leaves import norm
from chainrax._support.messages import describe

_MOST_LISTED = 3


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    more = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def likewise(places: Sequence[str]) -> str:
    """The sentence that folds like findings at other places into one. May be empty."""
    return f" The same happens at {listed(places, '; ')}." if places else ""


@dataclasses.dataclass(frozen=True)
class Cotangent:
    """A summary of one cotangent."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    norm: float

    @classmethod
    def of(cls, path: str, array: jax.Array | np.ndarray) -> Self:
        """Summarise a concrete array."""
        return cls(path, array.shape, array.dtype, norm(array))

    def __str__(self) -> str:
        remark = "  (all zeros)" if self.norm == 0 else ""
        return f"{self.path}: {describe(self)}, norm {self.norm:.4g}{remark}"


@dataclasses.dataclass
class Step:
    """One run of a hand-written rule, with the cotangents that it got and gave."""

    rule: str
    received: list[Cotangent]
    returned: list[Cotangent] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Remark:
    """Something suspicious.

    Its `kind` is "nonfinite", "exploding", "vanishing", "zero" or "precision".
    """

    kind: str
    message: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """One backward pass. Print it to read it.

    Attributes:
        name: The function's name.
        steps: The hand-written rules, in the order in which they ran.
        gradients: The gradient of each float leaf that was differentiated.
        findings: The gravest first: the first NaN or infinity, a gradient that explodes
            or vanishes, where it became all zeros, and changes of precision.
        notes: What was left out, and why.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> (leaf,) = cr.explain(lambda p: 3 * p["w"], {"w": jnp.ones(4)}).gradients
        >>> leaf.path, leaf.shape, leaf.norm
        ("args[0]['w']", (4,), 6.0)
    """

    name: str
    steps: list[Step]
    gradients: list[Cotangent]
    findings: list[Remark]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [f"Backward pass of {self.name}", "", "Hand-written rules, in order:"]
        for number, step in enumerate(self.steps, start=1):
            lines.append(f"  {number}. {step.rule}")
            lines += [f"       got  {cotangent}" for cotangent in step.received]
            lines += [f"       gave {cotangent}" for cotangent in step.returned]
        if not self.steps:
            lines.append("  none ran")
        lines += ["", "Gradients:", *(f"  {leaf}" for leaf in self.gradients)]
        if self.findings:
            lines += ["", "Findings:", *(f"  - {f.message}" for f in self.findings)]
        if self.notes:
            lines += ["", "Notes:", *(f"  - {note}" for note in self.notes)]
        return "\n".join(lines)
