"""What the command needs of the audit without importing JAX."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

GRADIENT = "gradient of "
"""What the name of a gradient's report starts with."""
_ORDER = "fail", "inconclusive", "unchecked", "pass"


def flags(options: Mapping[str, Any]) -> list[str]:
    """The words of the command line that give a check these options."""
    defaults = {"seed": 0, "order": 1, "rtol": None}
    changed = [name for name, value in defaults.items() if options[name] != value]
    words = [word for name in changed for word in (f"--{name}", str(options[name]))]
    return words + ["--special"] * options["special"]


def severity(status: str, errors: Iterable[float | str | None]) -> tuple[int, float]:
    """Sorts the worst report first. A fault without a size counts as a large one."""
    sizes = [math.inf if error is None else float(error) for error in errors]
    return _ORDER.index(status), -max(sizes, default=0) if status == "fail" else 0
