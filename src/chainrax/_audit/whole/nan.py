"""The finding for a gradient that is not finite. `explain` finds its source."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp

from chainrax._audit.recording.gradient_site import GradientSite
from chainrax._audit.whole.operations import equations_in
from chainrax._explain.api import explain
from chainrax._support.jax_internals.jaxprs import Jaxpr, evaluate
from chainrax._support.leaves import Leaf
from chainrax.check._report import Finding

NAN = Finding(
    "fail", "nan", "", "it is NaN, although the value is finite.", error=math.inf
)
INFINITE = Finding(
    "inconclusive", "domain", "", "it is infinite, so it cannot be used."
)


def may_be_scaled(jaxpr: Jaxpr) -> bool:
    """In float16 a NaN may be an overflow that loss scaling expects, and skips."""
    equations = (x for eqn in jaxpr.eqns for x in (eqn, *equations_in(eqn)))
    avals = (var.aval for eqn in equations for var in eqn.outvars)
    return any(getattr(aval, "dtype", None) == jnp.float16 for aval in avals)


def located(
    finding: Finding, site: GradientSite, jaxpr: Jaxpr, given: Sequence[Leaf]
) -> Finding:
    """The finding, with the operation that makes the NaN or the infinity."""
    count, message = len(site.paths), finding.message
    # Without a source, it is still worth saying what the gradient is.
    with contextlib.suppress(Exception):
        point, constants = map(jnp.asarray, given[:count]), given[count:]
        found = explain(lambda *x: evaluate(jaxpr, [*x, *constants]), *point).findings
        message += "".join(f" {x.message}" for x in found if x.kind == "nonfinite")
    return dataclasses.replace(finding, message=message)
