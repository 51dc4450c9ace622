"""What a check returns."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from chainrax._support.messages import first_line

Status = Literal["pass", "fail", "inconclusive"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One reason why a check did not pass.

    Attributes:
        status: "fail" for a fault, "inconclusive" for what could not be tested.
        kind: One word for it, such as "mismatch", "dtype", "nonlinear" or "kink".
        path: The leaf, such as `args[0].weight`; "" if no one leaf is to blame.
        message: What was found, with a diagnosis where the numbers show one.
        index: The element, where one can be blamed.
        expected: The derivative that finite differences give there.
        actual: The derivative that the rule gives there.
        error: How far those are apart, as a part of `expected`: 0.3 for 30%.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> (finding,) = cr.check_rrule(jnp.abs, jnp.array([1.0, 0.0])).findings
        >>> finding.kind, finding.path, finding.index
        ('kink', 'args[0]', (1,))
    """

    status: Status
    kind: str
    path: str
    message: str
    index: tuple[int, ...] | None = None
    expected: complex | None = None
    actual: complex | None = None
    error: float | None = None

    def __str__(self) -> str:
        place = self.path + (f" at {list(self.index)}" if self.index else "")
        return f"{place}: {self.message}" if place else self.message


class Curve(NamedTuple):
    """How far the finite differences of one leaf are from the rule, step by step."""

    path: str
    steps: list[float]
    errors: list[float]


class Resolution(NamedTuple):
    """The smallest relative fault that would have shown in one leaf's gradient."""

    path: str
    fault: float


Remarks: TypeAlias = Iterable[Finding | Curve | Resolution | str]
"""What the steps of a check give. A string is a note."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of a check. It is true only for a pass.

    Attributes:
        name: The function's name.
        mode: "rrule" or "frule".
        seed: Pass it again to repeat the check.
        findings: The faults, worst first, and then what could not be tested.
        notes: What is worth knowing, but does not change the verdict.
        curves: With `curves=True`, the error against the step size for each leaf.
        resolution: The smallest relative fault in a leaf's gradient that the check
            resolves, for the leaf where that is largest. None if no gradient other
            than zero was measured.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.check_rrule(jnp.sin, 1.0)
        rrule of sin: pass (seed=0), and would see a fault of 0.002%
    """

    name: str
    mode: str
    seed: int
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    curves: tuple[Curve, ...] = ()
    resolution: float | None = None

    @property
    def status(self) -> Status:
        """The verdict: "pass", "fail" or "inconclusive"."""
        if any(finding.status == "fail" for finding in self.findings):
            return "fail"
        return "inconclusive" if self.findings else "pass"

    @property
    def ok(self) -> bool:
        """Whether the rule passed."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"{self.mode} of {self.name}: {self.status} (seed={self.seed})"]
        if self.ok and self.resolution is not None:
            lines[0] += f", and would see a fault of {percent(self.resolution)}"
        lines += [f"  {finding}" for finding in self.findings]
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])


def lack_of_memory(error: BaseException) -> Finding:
    """A check that has run out of memory says nothing about the rule."""
    message = (
        f"there is not enough memory for the check ({first_line(error)}). Check at "
        "smaller inputs."
    )
    return Finding("inconclusive", "memory", "", message)


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Faults by size, and then doubts. Like ones keep the order of the leaves."""

    def rank(finding: Finding) -> tuple[bool, float]:
        # Beyond a half, the size says more about the element than about the fault.
        is_sized = finding.status == "fail" and finding.error is not None
        size = min(finding.error or 0, 0.5) if is_sized else 0.5
        return finding.status != "fail", -float(f"{size:.1g}")

    return tuple(sorted(findings, key=rank))


def relative_error(expected: complex, actual: complex) -> float:
    """For `Finding.error`. It is infinite beside a zero, and for a NaN."""
    error = abs(actual - expected) / abs(expected) if expected else math.inf
    return math.inf if math.isnan(error) else error


def percent(part: float) -> str:
    """For example `30%` or `0.002%`."""
    return f"{float(f'{100 * part:.2g}'):g}%"


def number(value: complex, digits: int = 6) -> str:
    """A real or complex number in few characters."""
    value = complex(value)
    return f"{value if value.imag else value.real:.{digits}g}"
