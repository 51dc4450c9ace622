"""Check differentiation rules against finite differences.

The names load on first use: pytest imports this package for its plugin in every
project that has chainrax installed, and that must not import JAX.
"""

import importlib
from typing import TYPE_CHECKING

from chainrax._support.pickles import publish

if TYPE_CHECKING:
    from ._api import check_frule, check_rrule, test_frule, test_rrule, test_scalar
    from ._audit.api import audit
    from ._report import Finding, Report
    from ._tangents import rand_tangent, test_approx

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


def _load(name: str) -> object:
    if name == "__test__":  # Where doctest looks for what a module does not yet hold.
        return {public: _load(public) for public in __all__}
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module in ("._api", "._audit.api", "._report", "._tangents"):
        names = vars(importlib.import_module(module, __name__))
        globals().update({public: names[public] for public in names.keys() & __all__})
    publish(__name__)
    return globals()[name]


if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.
    __getattr__ = _load


def __dir__() -> list[str]:
    return list(__all__)
