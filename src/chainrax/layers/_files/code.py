"""What the bytecode of a user's function tells, without running it."""

import dis
import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_NAMED_LOADS = (*_ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_DEREF")
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "setdefault", "pop"}
_PADDING = ("NOP", "EXTENDED_ARG", "RESUME")


class Reading(NamedTuple):
    """The facts about one function.

    Attributes:
        form: The version of Python and a digest of the steps, which leaves out layout,
            the names of local variables, and the numbers that are written in the code.
        numbers: Those numbers.
        words: The attributes and global names that it reads, and its strings.
        changed: The names of what it assigns to or adds to, outside itself.
        imports: The packages that it imports.
        may_not_end: Whether it has a `while` loop.
    """

    form: str
    numbers: tuple[float, ...]
    words: frozenset[str]
    changed: frozenset[str]
    imports: frozenset[str]
    may_not_end: bool


def digest(value: object) -> str:
    """A short name for a value whose `repr` is the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=1024)
def read_code(code: types.CodeType) -> Reading:
    """Read `code`, and that of the functions defined in it."""
    steps = list(_steps(code))
    numbers: list[float] = []
    words: set[str] = set()

    def blank(literal: object) -> object:
        if isinstance(literal, slice):
            literal = literal.start, literal.stop, literal.step
        if isinstance(literal, frozenset):  # Its order differs between processes.
            literal = tuple(sorted(literal, key=repr))
        if isinstance(literal, tuple):
            return tuple(map(blank, literal))
        if isinstance(literal, int | float):
            numbers.append(literal)
            return 0
        if isinstance(literal, str):
            words.add(literal)
        return "code" if isinstance(literal, types.CodeType) else literal

    def operand(step: dis.Instruction) -> object:
        if step.opcode in dis.hasconst or step.opname == "LOAD_SMALL_INT":
            return blank(step.argval)
        is_outer = step.opcode in dis.hasname or step.opcode in dis.hasfree
        return step.argval if is_outer else step.arg

    form = digest([(step.opname, operand(step)) for step in steps])
    names = [step.opname for step in steps]
    words.update(step.argval for step in steps if step.opname in _NAMED_LOADS)
    if "DICT_MERGE" in names:  # `**options` reads every key, as `items` does.
        words.add("items")
    return Reading(
        f"{sys.implementation.cache_tag}:{form}",
        tuple(numbers),
        frozenset(words),
        frozenset(_changed(steps, code)),
        frozenset(x.argval.split(".")[0] for x in steps if x.opname == "IMPORT_NAME"),
        any("BACKWARD" in name for name in names) and "FOR_ITER" not in names,
    )


def _steps(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (x for x in dis.get_instructions(code) if x.opname not in _PADDING)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _steps(inner)


def _changed(steps: list[dis.Instruction], code: types.CodeType) -> Iterator[str]:
    last_name = ""
    for step, before in zip(steps[1:], steps, strict=False):
        if before.opname in _NAMED_LOADS:
            last_name = before.argval
        is_outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if is_outer or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            yield step.argval
        elif step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") or (
            step.opname in _ATTRIBUTE_LOADS
            and step.argval in _MUTATORS
            # Neither `x.at[0].add` nor `jnp.add` changes anything.
            and before.opname in _NAMED_LOADS
            and last_name not in ("jnp", "np", "numpy", "lax", "operator")
        ):
            yield last_name
