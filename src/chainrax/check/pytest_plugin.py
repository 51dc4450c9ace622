"""`pytest --chainrax` runs the examples of every rule as tests.

pytest loads this in every project that has chainrax installed, so it imports JAX only
once the option is given.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

_MARK = "def_example"


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add `--chainrax` and `--chainrax-seed`."""
    group = parser.getgroup("chainrax")
    group.addoption(
        "--chainrax", action="store_true", help="check every rule at its examples"
    )
    group.addoption("--chainrax-seed", type=int, default=0, help="the checks' seed")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Any:
    """Collect the Python files that define examples, and import no others."""
    is_candidate = parent.config.getoption("chainrax") and file_path.suffix == ".py"
    if is_candidate and _MARK in file_path.read_text("utf-8", errors="replace"):
        return RuleModule.from_parent(parent, path=file_path)
    return None


class RuleModule(pytest.Module):
    """A file with rules."""

    def collect(self) -> Iterator[pytest.Item]:
        """One item for each example that this file's rules have."""
        from chainrax.check._discovery import example_cases, find_rules

        for name, rule in find_rules(self.obj):
            for case in example_cases(name, rule):
                yield RuleItem.from_parent(self, name=case.name, case=case)


class RuleItem(pytest.Item):
    """One example of one rule."""

    def __init__(self, *, case: Any, **options: Any) -> None:
        super().__init__(**options)
        self._case = case

    def runtest(self) -> None:
        """Fail unless every mode passes."""
        reports = self._case.run(seed=self.config.getoption("chainrax_seed"))
        if not all(reports):
            pytest.fail("\n".join(map(str, reports)), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        """Where the rule is."""
        return self.path, 0, f"[chainrax] {self.name}"
