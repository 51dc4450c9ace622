"""ChainRules-style differentiation rules for JAX.

Names load on first use. pytest imports this package for its plugin in every project
that has chainrax installed, and that must not import JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chainrax import check, interp, layers, regularizers, rules  # noqa: F401
    from chainrax.check import (
        audit,
        check_frule,
        check_rrule,
        rand_tangent,
        test_approx,
        test_frule,
        test_rrule,
        test_scalar,
    )
    from chainrax.rules import (
        CustomRule,
        Diagonal,
        Explanation,
        Masked,
        NoTangent,
        ProjectTo,
        RuleError,
        Symmetric,
        Tangent,
        Thunk,
        Triangular,
        ZeroTangent,
        canonicalize,
        closure,
        custom_rule,
        dot,
        explain,
        frule,
        frule_via_ad,
        gradient,
        hook,
        ignore_derivatives,
        non_differentiable,
        not_implemented,
        rrule,
        rrule_via_ad,
        scalar_rule,
        show_gradient,
        strict,
        unbroadcast,
        zero_tangent,
    )

__version__ = "0.2.0"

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
    "audit",
    "canonicalize",
    "check_frule",
    "check_rrule",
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
    "rand_tangent",
    "rrule",
    "rrule_via_ad",
    "scalar_rule",
    "show_gradient",
    "strict",
    "test_approx",
    "test_frule",
    "test_rrule",
    "test_scalar",
    "unbroadcast",
    "zero_tangent",
]

_SUBPACKAGES = ("check", "interp", "layers", "regularizers", "rules")


def _load(name: str) -> object:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"chainrax.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'chainrax' has no attribute {name!r}")
    home = importlib.import_module("chainrax.check")
    if name not in home.__all__:
        home = importlib.import_module("chainrax.rules")
    globals()[name] = getattr(home, name)
    return globals()[name]


if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = _load


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES, "__version__"]
