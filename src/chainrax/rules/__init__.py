"""Tangent types, projection, and rules that work under any transform."""

from chainrax._support.pickles import publish
from chainrax.rules._closure import closure
from chainrax.rules._custom_rule import CustomRule, custom_rule
from chainrax.rules._differentiate import (
    frule,
    frule_via_ad,
    gradient,
    rrule,
    rrule_via_ad,
)
from chainrax.rules._errors import RuleError
from chainrax.rules._explain.api import explain
from chainrax.rules._explain.report import Explanation
from chainrax.rules._hooks import (
    hook,
    ignore_derivatives,
    non_differentiable,
    show_gradient,
)
from chainrax.rules._scalar_rule import scalar_rule
from chainrax.rules._settings import strict
from chainrax.rules._tangents.markers import (
    NoTangent,
    Thunk,
    ZeroTangent,
    not_implemented,
)
from chainrax.rules._tangents.projection import canonicalize, unbroadcast, zero_tangent
from chainrax.rules._tangents.projectors import (
    Diagonal,
    Masked,
    ProjectTo,
    Symmetric,
    Triangular,
)
from chainrax.rules._tangents.tangent import Tangent, dot

__all__ = [
    "CustomRule",
    "Diagonal",
    "Explanation",
    "Masked",
    "NoTangent",
    "ProjectTo",
    "RuleError",
    "Symmetric",
    "Tangent",
    "Thunk",
    "Triangular",
    "ZeroTangent",
    "canonicalize",
    "closure",
    "custom_rule",
    "dot",
    "explain",
    "frule",
    "frule_via_ad",
    "gradient",
    "hook",
    "ignore_derivatives",
    "non_differentiable",
    "not_implemented",
    "rrule",
    "rrule_via_ad",
    "scalar_rule",
    "show_gradient",
    "strict",
    "unbroadcast",
    "zero_tangent",
]

publish(__name__)
RuleError.__module__ = "chainrax"  # as tracebacks should name it
