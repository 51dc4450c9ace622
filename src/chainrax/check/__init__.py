"""Check differentiation rules against finite differences.

The names load on first use: pytest imports this package for its plugin in every
project that has chainrax installed, and that must not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._api import check_frule, check_rrule, test_frule, test_rrule, test_scalar
    from ._report import Finding, Report
    from ._tangents import rand_tangent, test_approx

__all__ = [
    "Finding",
    "Report",
    "check_frule",
    "check_rrule",
    "rand_tangent",
    "test_approx",
    "test_frule",
    "test_rrule",
    "test_scalar",
]

_MODULES = {
    "Finding": "._report",
    "Report": "._report",
    "rand_tangent": "._tangents",
    "test_approx": "._tangents",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(_MODULES.get(name, "._api"), __name__)
    return getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)
