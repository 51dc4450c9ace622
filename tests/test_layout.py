"""Imports point one way, and what is public is documented."""

import ast
import collections
import graphlib
import importlib
from pathlib import Path

import pytest

import chainrax

SOURCE = Path(chainrax.__file__).parent
MAY_IMPORT = {
    "_support": set(),
    "rules": set(),
    "check": {"rules"},
    "interp": {"rules"},
    "regularizers": {"rules"},
    "layers": {"rules", "interp"},
    "_explain": {"rules"},
    "_audit": {"rules", "check", "_explain"},
}
# A product may use the private names of the packages that it is built on. In return,
# the `__init__.py` of the first of those exports it.
BUILT_ON = {"_explain": ["rules"], "_audit": ["check", "rules", "_explain"]}
PUBLIC = [name for name in MAY_IMPORT if not name.startswith("_")]
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path
    for path in SOURCE.rglob("*.py")
}
UNSTABLE = ("jax.core", "jax.extend", "jax.interpreters", "jax.experimental")
# Besides `jax_internals`, only the files that define or lower a primitive.
MAY_USE_UNSTABLE_JAX = {
    "chainrax.rules._lowering.linear_primitive",
    "chainrax.rules._lowering.shared_outputs",
    "chainrax._audit.recording.tap",
    "chainrax.interp._core.dispatch",
    "chainrax.interp._core.prefilter",
    "chainrax.interp._core.primitives",
    "chainrax.interp._backends.custom_call",
}


def imports(path):
    """Each imported name as its parts, with relative imports made absolute."""
    names, folder = [], path.relative_to(SOURCE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = folder[: len(folder) + 1 - node.level] if node.level else ()
            module = ".".join(filter(None, [*base, node.module]))
            names += [f"{module}.{alias.name}" for alias in node.names]
    return [name.split(".") for name in names]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_uses_only_public_names_of_those_below_it(package):
    files = list((SOURCE / package).rglob("*.py"))
    assert files
    for path in files:
        for first, *rest in imports(path):
            assert "_src" not in rest, path
            if first != "chainrax" or rest[0] in (package, "_support"):
                continue
            if path.stem == "__init__" and BUILT_ON.get(rest[0], [""])[0] == package:
                continue
            assert rest[0] in MAY_IMPORT[package], path
            if rest[0] not in BUILT_ON.get(package, ()):
                assert not any(part.startswith("_") for part in rest), path


@pytest.mark.parametrize("package", [*MAY_IMPORT, "cli"])
def test_no_modules_import_each_other(package):
    own = {name for name in MODULES if name.startswith(f"chainrax.{package}.")}
    graph = {
        name: own
        & {".".join(n[:k]) for n in imports(MODULES[name]) for k in (-1, None)}
        for name in own
    }
    assert any(graph.values())
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_unstable_jax_is_kept_in_few_files():
    def is_unstable(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        used = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        used += map(".".join, imports(path))
        return any(name.startswith(UNSTABLE) for name in used)

    found = {name for name, path in MODULES.items() if is_unstable(path)}
    assert {x for x in found if ".jax_internals." not in x} == MAY_USE_UNSTABLE_JAX


def test_a_folder_holds_about_a_dozen_modules_at_most():
    counts = collections.Counter(
        path.parent for path in MODULES.values() if path.stem != "__init__"
    )
    assert {folder: n for folder, n in counts.items() if n > 13} == {}


@pytest.mark.parametrize("package", PUBLIC)
def test_every_public_name_has_an_example(package):
    module = importlib.import_module(f"chainrax.{package}")
    lacking = [
        n for n in module.__all__ if ">>>" not in (getattr(module, n).__doc__ or "")
    ]
    assert lacking == []


def test_the_top_level_has_the_rules_and_the_checks():
    checks = set(chainrax.check.__all__) - {"Finding", "Report"}
    assert set(chainrax.__all__) == {*chainrax.rules.__all__, *checks}
    for module in (chainrax, chainrax.check):
        assert all(hasattr(module, name) for name in dir(module))
        with pytest.raises(AttributeError, match="has no attribute 'absent'"):
            module.absent  # noqa: B018
