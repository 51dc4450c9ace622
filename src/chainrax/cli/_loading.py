"""Importing a job's source, and finding the functions to check in it."""

import difflib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from chainrax._support.messages import first_line
from chainrax.check._discovery import find_rules, offered_rules
from chainrax.check._kinds import Function
from chainrax.cli._errors import UsageError
from chainrax.cli._results import Error, Job, Message, Send, Step
from chainrax.cli._targets import import_name, module_name, rule_files


def functions(job: Job, send: Send) -> Iterator[tuple[str, Function]]:
    """The rules in the job's source, or the one function that it names."""
    module = _load(job.source, send, is_named=job.is_named)
    if module is None:
        return
    label = job.label or _public_name(module)
    if job.function:
        yield f"{label}:{job.function}", _attribute(module, job.function)
        return
    # In a folder, a re-exported rule is found in the file that defines it.
    for name, rule in offered_rules(module) if job.is_named else find_rules(module):
        yield f"{label}:{name}", rule
    for folder in getattr(module, "__path__", ()) if job.is_named else ():
        for path in rule_files(Path(folder)):
            source = module_name(module.__name__, *path.relative_to(folder).parts)
            if source not in job.skip and (inner := _load(source, send)):
                for name, rule in find_rules(inner):
                    yield f"{_public_name(inner)}:{name}", rule


def reference(job: Job) -> Function | None:
    """The function that `--reference` names, in the job's source unless it says."""
    if not (text := job.options["reference"]):
        return None
    source, _, name = text.rpartition(":")
    replies: list[Message] = []
    module = _load(source or job.source, replies.append, is_named=True)
    if module is None:
        (error,) = (x for x in replies if isinstance(x, Error))
        raise UsageError(f"--reference {text}: {error.message}")
    return _attribute(module, name)


def _public_name(module: ModuleType) -> str:
    """A module's name; for one of chainrax's own, its public package."""
    name = module.__name__
    return name.partition("._")[0] if name.startswith("chainrax.") else name


def _attribute(module: ModuleType, name: str) -> Function:
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        function = None
    if not callable(function):
        known = [rule for rule, _ in offered_rules(module)]
        close = difflib.get_close_matches(name, [*known, *vars(module)], 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Its rules: {known}."
        raise UsageError(f"{module.__name__} has no function {name!r}. {hint}")
    return function


def _load(source: str, send: Send, *, is_named: bool = False) -> ModuleType | None:
    """One module that fails to import does not hide the others."""
    send(Step("import", source))
    try:
        if Path(source).is_file():
            return _load_file(Path(source).resolve())
        if is_named:
            sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # pytest's skips, for one, are no Exception
        send(Error(source, f"cannot import it: {first_line(error)}", is_named))
        return None


def _load_file(path: Path) -> ModuleType:
    """Import a file under its package's name, so that its own imports work."""
    root, name = import_name(path)
    sys.path.insert(0, str(root))
    is_importable = path.suffix == ".py" and all(map(str.isidentifier, name.split(".")))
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
