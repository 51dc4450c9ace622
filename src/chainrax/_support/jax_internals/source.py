"""Where in the user's code an equation was made."""

from collections.abc import Hashable
from typing import NamedTuple

from jax.extend import source_info_util

from chainrax._support.jax_internals.jaxprs import Equation


class Frame(NamedTuple):
    """One call in the Python stack."""

    file: str
    line: int
    function: str


def frames(eqn: Equation) -> list[Frame]:
    """The stack that made the equation, innermost first, up to the enclosing jaxpr."""
    traceback = eqn.source_info.traceback
    stack = traceback.frames if traceback else ()
    return [Frame(f.file_name, f.line_num, f.function_name) for f in stack]


def named_scopes(eqn: Equation) -> list[str]:
    """The `jax.named_scope`s around the equation, up to the enclosing jaxpr."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Scope"]


def hide_from_source_info(file: str) -> None:
    """Keep JAX's errors and profiles from taking a file of ours for the user's."""
    source_info_util.register_exclusion(file)


def call_sites(eqn: Equation) -> Hashable:
    """Equal for equations that the same chain of calls made, as in a Python loop.

    Unlike `frames` it tells two calls on one line apart, and it is much quicker.
    """
    traceback = eqn.source_info.traceback
    codes, offsets = traceback.raw_frames() if traceback else ((), ())
    # The traceback keeps the code objects alive, and they are slow to hash.
    return tuple(map(id, codes)), tuple(offsets)
