"""Values, functions and errors in the few words that a message has room for."""

from typing import Any


def describe(value: Any) -> str:
    """For example `float32[3,4]`, `a list of 2` or `a Dense`."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    if type(value) in (tuple, list):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    return f"a {type(value).__name__}"


def name_of(function: Any) -> str:
    """The name of a function, or of a callable object's class."""
    return str(getattr(function, "__name__", type(function).__name__))


def first_line(error: BaseException) -> str:
    """An exception as one line of a report."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether Python or XLA ran out of memory, perhaps behind another error."""
    if error is None:
        return False
    # XLA keeps only the text of what a callback raised.
    words = ("RESOURCE_EXHAUSTED", "Out of memory", "MemoryError")
    is_own = isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )
    return is_own or is_out_of_memory(error.__cause__)
