"""Which operations of a gradient are watched, and who answers for each."""

import dataclasses
import functools
import os
from collections.abc import Iterator

import jax

from chainrax._audit.recording.selection import Label, Role, Selection
from chainrax._explain.place import Place
from chainrax._support.jax_internals import custom_rules, jaxprs
from chainrax._support.jax_internals.differentiation import is_jaxs_own
from chainrax._support.jax_internals.jaxprs import Equation
from chainrax._support.jax_internals.source import frames, named_scopes
from chainrax._support.leaves import is_inexact
from chainrax.check._kinds import Definition, module_of
from chainrax.check._vectors import epsilon

# JAX's primitives that take a derivative, or a transpose, from their caller.
_WITH_GIVEN_RULES = {"linear_call", "custom_linear_solve", "custom_root", "CustomRoot"}
# Its derivative is that of the distribution, and not that of one draw.
_SAMPLERS = {"random_gamma"}
# Smooth operations, which cannot be at fault. Not watching them saves compiling.
_PLAIN = frozenset(
    """add add_any broadcast_in_dim chainrax_watch complex concatenate conj
    conv_general_dilated convert_element_type copy cos cumsum device_put div dot_general
    dynamic_slice dynamic_update_slice erf exp expm1 fft gather imag integer_pow log
    log1p logistic mul name neg optimization_barrier pad psum psum_invariant pvary real
    reduce_sum reshape reshard rev rsqrt scatter-add sharding_constraint sin slice split
    sqrt square squeeze stack stop_gradient sub tanh tile transpose unstack""".split()  # noqa: SIM905
)
_NOT_THE_USERS = (
    os.path.dirname(jax.__file__),
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
)
# The relative error that an operation may have. JAX's own are exact; a rule may
# approximate, and the checker holds it to more when it is alone; a solver stops early.
_EXACT, _HAND_WRITTEN, _ITERATIVE = 1e-4, 1e-3, 5e-3


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """One equation of the replay, in all turns of the loops around it.

    Attributes:
        owner: Its hand-written derivative. None for an operation of plain JAX.
    """

    place: Place
    owner: Definition | None
    role: Role

    @property
    def is_judged(self) -> bool:
        """Whether its derivative should be that of its value."""
        return self.role in (Role.CHECKED, Role.IN_PLACE)

    @functools.cached_property
    def _inside(self) -> list[Equation]:
        return list(equations_in(self.place.eqn))

    @functools.cached_property
    def labels(self) -> list[Label]:
        """The rules that its function calls."""
        scopes = (x for eqn in self._inside for x in named_scopes(eqn))
        return [
            x for x in scopes if isinstance(x, Label) and x.definition != self.owner
        ]

    @functools.cached_property
    def iterates(self) -> bool:
        """Whether it may be a solver, whose value is right only to a tolerance."""
        return any(x.primitive.name in ("while", "scan") for x in self._inside)

    @property
    def rejects(self) -> bool:
        """Whether it may draw by rejection, which no fixed key can check."""
        names = {eqn.primitive.name for eqn in self._inside}
        return {"while", "random_bits"} <= names or bool(names & _SAMPLERS)

    @functools.cached_property
    def rtol(self) -> float:
        """The relative error that its derivative may have."""
        if self.owner is None:
            return _EXACT
        floats = [x.aval for x in self.place.eqn.outvars if is_inexact(x.aval)]
        least = _ITERATIVE if self.iterates else _HAND_WRITTEN
        return max([least, *(epsilon(aval.dtype) for aval in floats)])


def equations_in(eqn: Equation) -> Iterator[Equation]:
    """Those inside an equation, at any depth."""
    body = custom_rules.body_of(eqn)
    for inner in jaxprs.inner_equations(eqn) if body is None else body.eqns:
        yield inner
        yield from equations_in(inner)


def is_hand_written(eqn: Equation) -> bool:
    """Whether someone other than JAX gave the equation its derivative."""
    name = jaxprs.primitive_name(eqn)
    return name not in _PLAIN and (
        custom_rules.has_rule(eqn) or name in _WITH_GIVEN_RULES or not is_jaxs_own(eqn)
    )


def is_watched(eqn: Equation, *, everything: bool) -> bool:
    """Hand-written operations are; with `everything`, all that could be at fault."""
    name = eqn.primitive.name
    has_floats = all(
        any(is_inexact(x.aval) for x in side) for side in (eqn.invars, eqn.outvars)
    )
    is_suspect = name in _SAMPLERS or (everything and name not in _PLAIN)
    return has_floats and (is_suspect or is_hand_written(eqn))


def operation_at(place: Place, selection: Selection) -> Operation:
    """The operation, with the rule whose call it is, or else as a rule of its own."""
    if not is_hand_written(eqn := place.eqn):
        is_sampler = eqn.primitive.name in _SAMPLERS
        return Operation(place, None, Role.GUARD if is_sampler else Role.CHECKED)
    scopes = (x for level in place.levels() for x in named_scopes(level.eqn)[::-1])
    if label := next((x for x in scopes if isinstance(x, Label)), None):
        return Operation(place, label.definition, label.role)
    stack = (frame for level in place.levels() for frame in frames(level.eqn))
    caller = next((x for x in stack if not x.file.startswith(_NOT_THE_USERS)), None)
    location = f"{caller.file}:{caller.line}" if caller else ""
    module = module_of(eqn.primitive.impl)
    owner = Definition(place.name, place.name, module, location, None, {})
    return Operation(place, owner, selection.choose(owner, None)[0])
