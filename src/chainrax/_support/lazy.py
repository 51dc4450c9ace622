"""Public names that load on first use."""

import importlib
import sys
from collections.abc import Callable, Mapping

from chainrax._support.pickles import adopt


def loader(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """A `__getattr__` for `package`, from the module that defines each name."""

    def load(name: str) -> object:
        if name == "__test__":  # Where doctest looks for what a module does not hold.
            return {public: load(public) for public in homes}
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        # All at once: a class must have its public name before an instance is pickled.
        for public, home in homes.items():
            value = getattr(importlib.import_module(home), public)
            adopt(value, package)
            setattr(sys.modules[package], public, value)
        return getattr(sys.modules[package], name)

    return load
