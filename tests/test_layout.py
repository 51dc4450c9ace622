"""Imports point one way, and what is public is documented."""

import ast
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
}
PUBLIC = [name for name in MAY_IMPORT if name != "_support"]


def imports(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name.split(".") for name in names]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_uses_only_public_names_of_those_below_it(package):
    files = list((SOURCE / package).glob("*.py"))
    assert files
    for path in files:
        for first, *rest in imports(path):
            assert "_src" not in rest, path
            if first == "chainrax" and rest[0] not in (package, "_support"):
                assert rest[0] in MAY_IMPORT[package], path
                assert not any(part.startswith("_") for part in rest), path


@pytest.mark.parametrize("package", [*MAY_IMPORT, "cli"])
def test_no_modules_import_each_other(package):
    graph = {
        path.stem: {n[2] for n in imports(path) if n[:2] == ["chainrax", package]}
        for path in (SOURCE / package).glob("*.py")
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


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
