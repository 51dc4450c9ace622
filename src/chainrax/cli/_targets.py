"""From the targets on the command line to jobs, without importing any of them."""

import ast
import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from chainrax.cli._errors import UsageError
from chainrax.cli._results import Job

OWN_PACKAGES = ("chainrax.interp", "chainrax.layers", "chainrax.regularizers")
# The names with which code makes a rule, or adds to one.
_MAKERS = frozenset(
    """CustomRule custom_rule scalar_rule def_rrule def_frule def_example custom_jvp
    custom_vjp custom_gradient defjvp defjvps defvjp filter_custom_jvp filter_custom_vjp
    def_jvp def_fwd def_bwd""".split()  # noqa: SIM905
)
_SKIPPED_FILES = ("__main__.py", "setup.py", "conftest.py", "test_*.py", "*_test.py")
_SKIPPED_FOLDERS = ("site-packages", "tests", "test")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def jobs(targets: Sequence[str], options: dict[str, Any]) -> list[Job]:
    """One job for each file and module, since their imports may clash."""
    found: dict[tuple[str, str], Job] = {}
    for target in targets or OWN_PACKAGES:
        for job in _jobs_of(target, options):
            is_file = os.path.isfile(job.source)
            source = os.path.realpath(job.source) if is_file else job.source
            found.setdefault((source, job.function), job)
    namesakes = collections.defaultdict(set)
    for source, _ in found:
        namesakes[import_name(Path(source))[1]].add(source)
    for (source, _), job in found.items():
        if len(namesakes[import_name(Path(source))[1]]) > 1:
            job.label = job.source
    return list(found.values())


def _jobs_of(target: str, options: dict[str, Any]) -> list[Job]:
    source, colon, function = target.rpartition(":")
    if not colon or os.path.exists(target):
        source, function = target, ""
    if os.path.isdir(source) and not function:
        files = rule_files(Path(source))
        return [Job(options, str(path), is_named=False) for path in files]
    is_path = source.endswith(".py") or len(Path(source).parts) > 1
    if is_path and not os.path.isfile(source):
        raise UsageError(f"{source}: no such file.")
    return [Job(options, source, function)]


def import_name(path: Path) -> tuple[Path, str]:
    """The folder from which Python would import a file, and the name it would have."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root, module_name(*path.relative_to(root).parts)


def module_name(*parts: str) -> str:
    """The module that a relative path holds."""
    return ".".join(parts).removesuffix(".py").removesuffix(".__init__")


def rule_files(folder: Path) -> list[Path]:
    """The files below `folder` that can define a rule when they are imported.

    Importing a file runs it, so a training script must not be among them.
    """
    trees = {path: _parse(path) for path in _python_files(folder)}
    makers = set(_MAKERS)
    for tree in trees.values():
        makers |= _factories(tree, _aliases(tree, _MAKERS))
    return [
        path
        for path, tree in trees.items()
        if _names(_run_on_import(tree)) & _aliases(tree, makers)
    ]


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if name[0] != "." and name not in _SKIPPED_FOLDERS
            if not Path(parent, name, "pyvenv.cfg").exists()
        )
        for path in (Path(parent, name) for name in sorted(files)):
            is_skipped = path.name[0] == "." or any(map(path.match, _SKIPPED_FILES))
            if path.suffix == ".py" and path.is_file() and not is_skipped:
                yield path


def _parse(path: Path) -> ast.AST:
    """A file that seems to have a rule, but cannot be read, must show as an error."""
    try:
        text = path.read_bytes()
    except OSError:
        return ast.Name("custom_rule")
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Name(next((x for x in _MAKERS if x.encode() in text), ""))


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """All but the bodies of functions, and of `if __name__ == "__main__"`."""
    yield node
    children: Sequence[ast.AST] = list(ast.iter_child_nodes(node))
    if isinstance(node, _FUNCTIONS):
        children = node.decorator_list
    elif (
        isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    ):
        children = node.orelse
    for child in children:
        yield from _run_on_import(child)


def _names(nodes: Iterator[ast.AST]) -> set[str]:
    """The variables and attributes that some code uses."""
    return {getattr(x, "id", None) or getattr(x, "attr", "") for x in nodes} - {""}


def _aliases(tree: ast.AST, names: set[str] | frozenset[str]) -> set[str]:
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
    return {*names, *(x.asname for x in imports if x.asname and x.name in names)}


def _factories(tree: ast.AST, makers: set[str]) -> set[str]:
    """The functions that return a rule, and do not merely use one."""
    found = set()
    for function in getattr(tree, "body", ()):
        if not isinstance(function, _FUNCTIONS):
            continue
        rules = set()
        for node in ast.walk(function):
            match node:
                case ast.FunctionDef() if _names(_run_on_import(node)) & makers:
                    rules.add(node.name)
                case ast.Attribute(ast.Name(name), method) if method in makers:
                    rules.add(name)  # as in `f.defvjp(...)`
        for node in ast.walk(function):
            match node:
                case ast.Return(ast.Name(name)) if name in rules:
                    found.add(function.name)
                case ast.Return(ast.Call(called)) if _names(ast.walk(called)) & makers:
                    found.add(function.name)
    return found
