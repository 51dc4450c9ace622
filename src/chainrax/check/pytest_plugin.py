"""`pytest --chainrax` runs the examples of every rule as tests.

pytest loads this in every project that has chainrax installed, so it imports JAX only
once the option is given.
"""

import dataclasses
import functools
import sys
import types
import unittest
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from chainrax.check._discovery import Case

_MARK = "def_example"
_OUTCOMES = (
    pytest.skip.Exception,
    pytest.xfail.Exception,
    pytest.exit.Exception,
    unittest.SkipTest,
)
_TAKEN = pytest.StashKey[set[int]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--chainrax` and `--chainrax-seed`."""
    group = parser.getgroup("chainrax")
    group.addoption(
        "--chainrax", action="store_true", help="check every rule at its examples"
    )
    group.addoption("--chainrax-seed", type=int, default=0, help="the checks' seed")


def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> pytest.Collector | None:
    """Collect the Python files that define examples, and import no others."""
    is_candidate = parent.config.getoption("chainrax") and file_path.suffix == ".py"
    if is_candidate and _MARK in file_path.read_text("utf-8", errors="replace"):
        return ExampleModule.from_parent(parent, path=file_path)
    return None


def pytest_sessionfinish(session: pytest.Session) -> None:
    """xdist soon kills a worker that has finished, so an audit checks its rules now."""
    audited = sys.modules.get("chainrax.cli._audit.inside")
    if audited and hasattr(session.config, "workerinput"):
        audited.finish()


class ExampleModule(pytest.Module):
    """A file that gives examples, for its own rules or for imported ones."""

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        """Show pytest a copy of the module, in which each example is a test function.

        So fixtures, marks and parameters work as they do for any test.
        """
        from chainrax.check._discovery import examples_given_in

        taken = self.config.stash.setdefault(_TAKEN, set())
        seed = self.config.getoption("chainrax_seed")
        cases = examples_given_in(self.obj, taken)
        self._tests = {case.name: _test_of(case, seed) for case in cases}
        # Classes are left out, since pytest collects unittest's whatever it is told.
        kept = {k: x for k, x in vars(self.obj).items() if not isinstance(x, type)}
        self.obj = types.ModuleType(self.obj.__name__)
        vars(self.obj).update(kept | self._tests)
        return super().collect()

    def istestfunction(self, obj: object, name: str) -> bool:
        """The file's ordinary tests are collected as always, and not again here."""
        return name in self._tests


def _test_of(case: "Case", seed: int) -> Callable[..., None]:
    @functools.wraps(case.make_args)
    def test(**fixtures: object) -> None:
        make_args = functools.partial(case.make_args, **fixtures)
        reports = dataclasses.replace(case, make_args=make_args).run(
            _OUTCOMES, seed=seed
        )
        if not all(reports):
            pytest.fail("\n".join(map(str, reports)), pytrace=False)

    return test
