"""Tangent types, projection, and rules that work under any transform."""

from chainrax.rules._autodiff import frule, frule_via_ad, rrule, rrule_via_ad
from chainrax.rules._custom_rule import CustomRule, custom_rule
from chainrax.rules._errors import RuleError
from chainrax.rules._explain import explain
from chainrax.rules._explanation import Explanation
from chainrax.rules._gradient import gradient
from chainrax.rules._helpers import ignore_derivatives, non_differentiable, scalar_rule
from chainrax.rules._hooks import hook, show_gradient
from chainrax.rules._markers import NoTangent, Thunk, ZeroTangent, not_implemented
from chainrax.rules._modes import strict
from chainrax.rules._projection import canonicalize, unbroadcast, zero_tangent
from chainrax.rules._projectors import (
    Diagonal,
    Masked,
    ProjectTo,
    Symmetric,
    Triangular,
)
from chainrax.rules._tangent import Tangent, dot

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
