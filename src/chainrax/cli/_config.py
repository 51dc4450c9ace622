"""The options in `[tool.chainrax]` of the nearest pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from chainrax.cli._errors import UsageError

# Each key with the types that it takes, and an example.
_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    "seed": ((int,), "3"),
    "order": ((int,), "2"),
    "special": ((bool,), "true"),
    "rtol": ((int, float), "1e-3"),
    "timeout": ((int, float), "600"),
    "ignore": ((dict, list), '{ rounded = "straight-through" }'),
    "reference": ((dict,), '{ rounded = "my_module:identity" }'),
}


def read() -> dict[str, Any]:
    """The table. Its `ignore` maps each name to the reason, which may be empty."""
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if (path := next(filter(Path.is_file, files), None)) is None:
        return {}
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {})
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as TOML in UTF-8: {error}") from None
    options = dict(table.get("chainrax", {}))
    for key, value in options.items():
        if key not in _KEYS:
            raise UsageError(
                f"{path}: [tool.chainrax] has no option {key!r}. It takes "
                f"{', '.join(_KEYS)}."
            )
        types, example = _KEYS[key]
        texts = value.values() if isinstance(value, dict) else value
        is_right = type(value) in types and (key != "order" or value in (1, 2))
        if not is_right or (dict in types and any(type(x) is not str for x in texts)):
            quotes = " Put a name with dots in quotes." * isinstance(value, dict)
            raise UsageError(
                f"{path}: in [tool.chainrax], {key} is {value!r}, but must be like "
                f"{example}.{quotes}"
            )
    if isinstance(options.get("ignore"), list):
        options["ignore"] = dict.fromkeys(options["ignore"], "")
    return options
