"""From the targets on the command line to the functions that they name."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from chainrax._support.messages import first_line
from chainrax.check._discovery import find_rules
from chainrax.cli._errors import UsageError

OWN_PACKAGES = ("chainrax.interp", "chainrax.layers", "chainrax.regularizers")
_SCRIPTS = ("__main__.py", "setup.py", "conftest.py")


class Found(NamedTuple):
    """A function, or else the reason why a module could not be searched."""

    name: str
    function: Callable[..., Any] | None
    problem: str = ""


def find(target: str) -> Iterator[Found]:
    """The rules in a target, or the one function that it names."""
    source, colon, name = target.rpartition(":")
    if not colon or Path(target).exists():
        source, name = target, ""
    if Path(source).is_dir() and not name:
        yield from _in_folder(Path(source))
        return
    module = _load(source)
    if name:
        yield Found(f"{_public_name(module)}:{name}", _attribute(module, name))
    elif hasattr(module, "__path__"):
        for folder in module.__path__:
            yield from _in_folder(Path(folder), module.__name__)
    else:
        yield from _in_module(module)


def _public_name(module: ModuleType) -> str:
    """A module's name; for one of chainrax's own, its public package."""
    name = module.__name__
    return name.partition("._")[0] if name.startswith("chainrax.") else name


def _in_module(module: ModuleType) -> Iterator[Found]:
    for name, rule in find_rules(module):
        yield Found(f"{_public_name(module)}:{name}", rule)


def _in_folder(folder: Path, package: str = "") -> Iterator[Found]:
    """One module that fails to import does not hide the others."""
    for path in sorted(folder.rglob("*.py")):
        parts = path.relative_to(folder).with_suffix("").parts
        if path.name in _SCRIPTS or any(
            p[0] == "." or p == "site-packages" for p in parts
        ):
            continue
        try:
            yield from _in_module(
                _load(_module_name(package, *parts) if package else str(path))
            )
        except UsageError as error:
            yield Found(str(path), None, str(error))


def _module_name(*parts: str) -> str:
    return ".".join(parts).removesuffix(".__init__")


def _attribute(module: ModuleType, name: str) -> Callable[..., Any]:
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        known = [rule for rule, _ in find_rules(module)]
        raise UsageError(
            f"{module.__name__} has no function {name!r}. Its rules: {known}."
        )
    return function


def _load(source: str) -> ModuleType:
    path = Path(source)
    is_path = source.endswith(".py") or len(path.parts) > 1
    if is_path and not path.is_file():
        raise UsageError(f"{source}: no such file.")
    try:
        if path.is_file():
            return _load_file(path.resolve())
        _add_to_path(Path.cwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {source}: {first_line(error)}") from None


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _load_file(path: Path) -> ModuleType:
    """Import a file under its package's name, so that its own imports work."""
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    _add_to_path(root)
    name = _module_name(*path.relative_to(root).with_suffix("").parts)
    is_importable = all(map(str.isidentifier, name.split(".")))
    known = importlib.util.find_spec(name) if is_importable else None
    if known and known.origin and Path(known.origin).resolve() == path:
        return importlib.import_module(name)
    # The name is taken by another module, or is none that Python could import.
    while name in sys.modules or known:
        name, known = f"{name}_", None
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
