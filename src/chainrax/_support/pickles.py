"""Keeping pickles independent of the private modules in which things are defined."""

import inspect
import pkgutil
import sys
import types

# The private names that pickles of version 0.1.0 hold, where they have moved since:
# "old.module:name": "new.module:name", both below `chainrax`.
MOVED: dict[str, str] = {
    "interp._axis:Axis": "interp._interpolate:Stored",
    "interp._axis:Plan": "interp._interpolate:Stored",
    "interp._library:BackendInfo": "interp._backends.loader:BackendInfo",
    "interp._library:backend_info": "interp:backend_info",
    "interp._spec:BSpline": "interp:BSpline",
    "interp._spec:NoInterp": "interp:NoInterp",
    "interp._spline:Recipe": "interp._interpolate:Recipe",
}


def publish(package: str) -> None:
    """Make new pickles name `package`, and give old ones the modules that they name.

    A package calls this last, with its `__name__`. Unpickling imports a module's
    package first, so the old names exist by the time that they are looked up.
    """
    namespace = sys.modules[package]
    for name in namespace.__all__:
        _adopt(getattr(namespace, name), package)
    for old, new in MOVED.items():
        module, name = f"chainrax.{old}".split(":")
        if module.startswith(f"{package}."):
            home = sys.modules.setdefault(module, types.ModuleType(module))
            setattr(home, name, pkgutil.resolve_name(f"chainrax.{new}"))


def _adopt(value: object, package: str) -> None:
    """Methods go with their class, or doctest would pass over their examples."""
    for member in vars(value).values() if isinstance(value, type) else ():
        method = getattr(member, "__func__", member)
        if inspect.isfunction(method) and method.__module__ == value.__module__:
            method.__module__ = package
    value.__module__ = package
