"""Keeping pickles independent of the private modules in which things are defined."""

import functools
import pkgutil
import sys
import types
from typing import Any

# The private names that pickles of version 0.1.0 hold, where they have moved since:
# "old.module:name": "new.module:name", both below `chainrax`.
MOVED: dict[str, str] = {
    "layers._adapters:Linen": "layers:Linen",
    "layers._adapters:Module": "layers:_ForeignModule",
    "layers._adapters:Static": "layers:_Static",
    "layers._affine:identity": "layers:_identity",
    "layers._layer:Layer": "layers:Layer",
    "layers._layer:constant": "layers:constant",
    "layers._nnx_module:NnxLayer": "layers:_NnxLayer",
    "layers._static:StaticFunction": "layers:_StaticFunction",
    "layers._to_nnx:to_nnx": "layers:to_nnx",
    "regularizers._fields:bending_energy": "regularizers:bending_energy",
    "regularizers._fields:total_variation": "regularizers:total_variation",
    "interp._axis:Axis": "interp._fitted.recipe:Stored",
    "interp._axis:Plan": "interp._fitted.recipe:Stored",
    "interp._library:BackendInfo": "interp._backends.loader:BackendInfo",
    "interp._library:backend_info": "interp:backend_info",
    "interp._spec:BSpline": "interp:BSpline",
    "interp._spec:NoInterp": "interp:NoInterp",
    "interp._spline:Recipe": "interp._fitted.recipe:Recipe",
    "rules._projectors:Diagonal": "rules:Diagonal",
    "rules._projectors:Masked": "rules:Masked",
    "rules._projectors:ProjectTo": "rules:ProjectTo",
    "rules._projectors:Symmetric": "rules:Symmetric",
    "rules._projectors:Triangular": "rules:Triangular",
    "rules._explanation:Explanation": "rules:Explanation",
    "rules._markers:NoTangent": "rules:NoTangent",
    "rules._markers:Thunk": "rules:Thunk",
    "rules._markers:ZeroTangent": "rules:ZeroTangent",
    "rules._markers:not_implemented": "rules:not_implemented",
    "rules._tangent:Tangent": "rules:Tangent",
    "rules._tangent:dot": "rules:dot",
    "rules._projection:canonicalize": "rules:canonicalize",
    "rules._projection:unbroadcast": "rules:unbroadcast",
    "rules._projection:zero_tangent": "rules:zero_tangent",
    "rules._explain:explain": "rules:explain",
    "rules._autodiff:frule": "rules:frule",
    "rules._autodiff:frule_via_ad": "rules:frule_via_ad",
    "rules._autodiff:rrule": "rules:rrule",
    "rules._autodiff:rrule_via_ad": "rules:rrule_via_ad",
    "rules._gradient:gradient": "rules:gradient",
    "rules._helpers:ignore_derivatives": "rules:ignore_derivatives",
    "rules._helpers:non_differentiable": "rules:non_differentiable",
    "rules._helpers:scalar_rule": "rules:scalar_rule",
    "rules._modes:strict": "rules:strict",
}


def publish(package: str) -> None:
    """Make new pickles name `package`, and give old ones the modules that they name.

    A package calls this last, with its `__name__`. Unpickling imports a module's
    package first, so the old names exist by the time that they are looked up.
    """
    namespace = sys.modules[package]
    for name in vars(namespace).keys() & namespace.__all__:
        adopt(getattr(namespace, name), package)
    for module in {f"chainrax.{old.partition(':')[0]}" for old in MOVED}:
        if module.startswith(f"{package}."):
            home = sys.modules.setdefault(module, types.ModuleType(module))
            # Looked up on demand, since one of the names needs a slow import.
            vars(home)["__getattr__"] = functools.partial(_find_moved, module)


def publish_private(package: str, *values: Any) -> None:
    """Let pickles find private classes and functions as `package._Name`."""
    for value in values:
        value.__qualname__ = f"_{value.__name__}"
        for module in value.__module__, package:
            setattr(sys.modules[module], value.__qualname__, value)
        adopt(value, package)


def _find_moved(module: str, name: str) -> object:
    new = MOVED.get(f"{module.removeprefix('chainrax.')}:{name}")
    if new is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"chainrax.{new}")


class _Home(str):
    """A class's `__module__`, for two readers who want different things of it.

    Pickle writes it down, and must get the public package. `inspect` looks it up in
    `sys.modules` to find the source, and must get the defining module.
    """

    defining: str

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.defining)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.defining)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def adopt(value: object, package: str) -> None:
    """Make `package` the home of a class or a function."""
    if not isinstance(value, type):
        value.__module__ = package
        return
    for member in vars(value).values():
        if isinstance(member, staticmethod):  # Pickle stores it as a plain function.
            member.__func__.__module__ = package
    home = _Home(package)
    home.defining = getattr(value.__module__, "defining", value.__module__)
    # From Python 3.13 on, a new module makes a class forget where it starts.
    line = vars(value).get("__firstlineno__")
    value.__module__ = home
    if line is not None:
        value.__firstlineno__ = line  # type: ignore[attr-defined]
