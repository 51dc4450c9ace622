"""Tangent types, projection, and rules that work under any transform."""

from typing import TYPE_CHECKING

from chainrax._support.lazy import loader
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

if TYPE_CHECKING:
    from chainrax._explain.api import explain
    from chainrax._explain.report import Explanation
else:  # `explain` is built on this package, and most programs never need it.
    __getattr__ = loader(
        __name__,
        {"explain": "chainrax._explain.api", "Explanation": "chainrax._explain.report"},
    )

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


def __dir__() -> list[str]:
    return list(__all__)
