"""Check differentiation rules against finite differences.

The names load on first use: pytest imports this package for its plugin in every
project that has chainrax installed, and that must not import JAX.
"""

from typing import TYPE_CHECKING

from chainrax._support.lazy import loader

if TYPE_CHECKING:
    from chainrax._audit.api import audit
    from chainrax.check._api import (
        check_frule,
        check_rrule,
        test_frule,
        test_rrule,
        test_scalar,
    )
    from chainrax.check._report import Finding, Report
    from chainrax.check._tangents import rand_tangent, test_approx

__all__ = [
    "Finding",
    "Report",
    "audit",
    "check_frule",
    "check_rrule",
    "rand_tangent",
    "test_approx",
    "test_frule",
    "test_rrule",
    "test_scalar",
]


_HOMES = {
    **dict.fromkeys(["check_frule", "check_rrule"], "chainrax.check._api"),
    **dict.fromkeys(["test_frule", "test_rrule", "test_scalar"], "chainrax.check._api"),
    **dict.fromkeys(["Finding", "Report"], "chainrax.check._report"),
    **dict.fromkeys(["rand_tangent", "test_approx"], "chainrax.check._tangents"),
    "audit": "chainrax._audit.api",
}

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = loader(__name__, _HOMES)


def __dir__() -> list[str]:
    return list(__all__)
