"""The smallest fault that a leaf's comparisons would have shown."""

from collections.abc import Sequence

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.compare import Comparer, Comparison


def resolution(comparer: Comparer, comparisons: Sequence[Comparison]) -> float | None:
    """By what part the rule's gradient could grow, and still agree.

    None for a gradient of zero, which no factor changes.
    """
    faults = [fault for c in comparisons for fault in _faults(comparer, c)]
    return float(min(faults)) if faults else None


def _faults(comparer: Comparer, c: Comparison) -> np.ndarray:
    claimed, blur = np.abs(c.claim), c.slack + tol.SAFETY * c.noise
    is_slope = claimed > np.maximum(blur - comparer.atol, tol.CLEAR * c.noise)
    is_slope &= claimed * c.ladder.unit > tol.SATURATED * c.estimate.level
    return ((blur + c.tolerance) / claimed)[is_slope & np.isfinite(claimed)]
