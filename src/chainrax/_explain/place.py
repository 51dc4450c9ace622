"""Where an operation ran: the line of the user's code, and the turn of a loop."""

import dataclasses
import functools
import sysconfig
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Self

import jax

from chainrax._support.jax_internals.custom_rules import (
    definition,
    has_rule,
    operation_name,
)
from chainrax._support.jax_internals.jaxprs import Equation
from chainrax._support.jax_internals.source import (
    Frame,
    call_sites,
    frames,
    named_scopes,
)

_MOST_CALLERS = 2
_JAX = Path(jax.__file__).parent
_NEVER_SHOWN = (_JAX, Path(__file__).parents[1])
_SAMPLER = str(Path(__file__).parents[1] / "interp")
_INSTALLED = {"site-packages", "dist-packages"}


@dataclasses.dataclass(frozen=True)
class Place:
    """One run of an equation. The same run is an equal place in every replay.

    Attributes:
        outer: The call, loop or branch that holds the equation.
        position: The equation's number in its jaxpr.
        turn: For a loop, the turn that is meant.
        branch: For a `cond`, the branch that was taken.
        in_pullback: For a hand-written rule, whether its backward pass is meant.
    """

    eqn: Equation = dataclasses.field(compare=False)
    outer: Self | None
    position: int
    turn: int | None = None
    branch: int | None = None
    in_pullback: bool = False

    @property
    def name(self) -> str:
        """The name of the primitive, or of the function that has a rule."""
        return operation_name(self.eqn)

    def levels(self) -> Iterator[Self]:
        """This place and those around it, innermost first."""
        yield self
        if self.outer:
            yield from self.outer.levels()

    def in_any_turn(self) -> tuple[tuple[int, int | None], ...]:
        """What the runs of one equation in all turns have in common."""
        return tuple((level.position, level.branch) for level in self.levels())

    @functools.cached_property
    def code(self) -> Hashable:
        """What the runs of one piece of code share, in all layers and turns."""
        return self.eqn.primitive, call_sites(self.eqn), self.outer and self.outer.code

    def is_plumbing(self) -> bool:
        """Whether it only hands values on, and is no part of what the user wrote."""
        return self.name.startswith("chainrax_") and not self.sampler_function()

    def sampler_function(self) -> str | None:
        """The function or class of `interp` that was called to get here, if any."""
        return _sampler_function(list(self.levels()))

    def describe(self, *, turns: bool = True) -> str:
        """For example `sqrt in norm at model.py:7 (block), in turn 2 ...`."""
        levels = list(self.levels())
        rules = [i for i, level in enumerate(levels) if i and level.in_pullback]
        if not rules:
            return _operation(levels) + self.location(turns=turns)
        inside, rule = levels[: rules[-1]], levels[rules[-1]]
        detail = _operation(inside) + _location(inside, turns)
        return f"{rule.describe(turns=turns)}, whose rule runs {detail}"

    def briefly(self) -> str:
        """Only the layer and the user's innermost line, as in a list of places."""
        stack = [frame for level in self.levels() for frame in frames(level.eqn)]
        lines = [_line(frame) for frame in stack if _is_users(frame.file)]
        return ", ".join(filter(None, [self._layer(), *lines[:1]])) or self.name

    def location(self, *, turns: bool = True) -> str:
        """What follows the operation's name in `describe`. It may be empty."""
        return _location(list(self.levels()), turns, self._layer())

    def _layer(self) -> str:
        levels = list(self.levels())
        # A custom_rule puts its own name around itself.
        rules = {level.name for level in levels if has_rule(level.eqn)}
        scopes = [name for level in levels[::-1] for name in named_scopes(level.eqn)]
        return "/".join(name for name in scopes if name not in rules)

    def library_function(self) -> str | None:
        """The library's function that the user's line called to get here."""
        return _library_function(list(self.levels()))


def _sampler_function(levels: list[Place]) -> str | None:
    stack = [frame for level in levels for frame in frames(level.eqn)]
    names = [frame.function for frame in stack if frame.file.startswith(_SAMPLER)]
    return names[-1].removesuffix(".__call__") if names else None


def _operation(levels: list[Place]) -> str:
    # The operations inside the sampler mean nothing to its user.
    if sampler := _sampler_function(levels):
        return sampler
    name, function = levels[0].name.lstrip("_"), _library_function(levels)
    return name if function in (None, name) else f"{name} in {function}"


def _library_function(levels: list[Place]) -> str | None:
    name = ""
    for level in levels:
        if level.eqn.primitive.name == "jit":
            name = level.eqn.params["name"]
        elif has_rule(level.eqn):
            name = level.name
        for frame in frames(level.eqn):
            if _is_users(frame.file):
                return name.lstrip("_") or None
            # Most of jax.numpy is jitted, and so has a name. Some of jax.nn is not.
            if _JAX in (path := Path(frame.file)).parents and path.parent.name == "nn":
                name = frame.function
    return name.lstrip("_") or None


def _location(levels: list[Place], turns: bool, layer: str = "") -> str:
    """The user's innermost line, and then the callers and the loops around it."""
    stacks = [
        [frame for frame in frames(level.eqn) if _is_shown(frame.file)]
        for level in levels
    ]
    shown = [frame for stack in stacks for frame in stack]
    if not shown and has_rule(levels[0].eqn):  # `explain` was given the rule itself.
        shown = [f for f in [definition(levels[0].eqn)] if f.file and _is_shown(f.file)]
    users = [frame for frame in shown if _is_users(frame.file)]
    main = next(iter(users or shown), None)

    def line(frame: Frame) -> str:
        is_beside = main and frame is not main and frame.file == main.file
        return _line(frame, with_file=not is_beside)

    parts = [layer]
    if main:
        parts += [line(main), "" if shown[0] is main else f"inside {line(shown[0])}"]
    text = " at " + ", ".join(filter(None, parts)) if any(parts) else ""
    callers = [frame for frame in users if frame[:2] != users[0][:2]][:_MOST_CALLERS]
    for level, stack in zip(levels, stacks, strict=True):
        stack = [frame for frame in stack if _is_users(frame.file)]
        if turns and level.turn is not None:
            loop = "scan" if level.name == "scan" else "while loop"
            text += f", in turn {level.turn} (counting from 0) of the {loop}"
            if stack and (start := stack.pop(0)) is not main:
                text += f" at {line(start)}"
        text += "".join(f", called from {line(f)}" for f in stack if f in callers)
    return text


def _line(frame: Frame, *, with_file: bool = True) -> str:
    start = f"{_short(frame.file)}:" if with_file else "line "
    return f"{start}{frame.line} ({frame.function.rpartition('.')[2]})"


@functools.cache
def _is_shown(file: str) -> bool:
    """Whether a file is the user's or a library's, other than JAX and chainrax."""
    path = Path(file)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib"))
    if file.startswith("<frozen") or (is_pythons and _INSTALLED.isdisjoint(path.parts)):
        return False
    return not any(map(path.is_relative_to, _NEVER_SHOWN))


@functools.cache
def _is_users(file: str) -> bool:
    return _is_shown(file) and _INSTALLED.isdisjoint(Path(file).parts)


def _short(file: str) -> str:
    """The path from the folder of installed packages, or from the working one."""
    path = Path(file)
    bases = [parent for parent in path.parents if parent.name in _INSTALLED]
    for base in (*bases, Path.cwd()):
        if path.is_relative_to(base):
            return str(path.relative_to(base))
    return file
