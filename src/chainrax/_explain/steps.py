"""The hand-written rules that run in a backward pass, with their cotangents."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from chainrax._explain import tape
from chainrax._explain.findings.precision import Cast
from chainrax._explain.report import Cotangent, Step
from chainrax._support.jax_internals.custom_rules import rule_kind
from chainrax._support.leaves import is_differentiable, replaced, split
from chainrax._support.paths import leaf_paths
from chainrax.rules import _settings
from chainrax.rules._lowering.call import Call
from chainrax.rules._lowering.linear_primitive import LinearMap
from chainrax.rules._lowering.output import Output

P = ParamSpec("P")
R = TypeVar("R")
TAP = "chainrax_tap"


class Recorder:
    """Collects the cotangents that enter and leave each rule."""

    def __init__(self) -> None:
        self.casts: dict[Cast, None] = {}
        self._steps: list[Step] = []
        self._watched: set[str] = set()

    def watching(self, function: Callable[P, R]) -> Callable[P, R]:
        """`function`, with taps around the rules that it calls.

        JAX compiles anew for each recorder, so as little as possible runs this way.
        """

        def watched(*args: P.args, **kwargs: P.kwargs) -> R:
            with _settings.observer(self):
                return function(*args, **kwargs)

        return watched

    def take_steps(self) -> list[Step]:
        """The rules that have run since the last time that this was asked."""
        jax.effects_barrier()
        steps, self._steps = self._steps, []
        return steps

    def after_pullback(self, call: tape.Segment) -> None:
        """Add the step of a plain `jax.custom_vjp`, which only a replay can see."""
        place = call.place
        if rule_kind(place.eqn) == "vjp" and place.name not in self._watched:
            got = [Cotangent.of("output", node.value) for node in call.received]
            gave = [Cotangent.of("input", node.value) for node in call.pulled if node]
            jax.effects_barrier()
            self._steps.append(Step(place.name, got, gave))

    def cast(self, rule: str, path: str, found: np.dtype, expected: np.dtype) -> None:
        """Note that a rule's tangent was cast to its primal's dtype."""
        self.casts[Cast(rule, path, found, expected)] = None

    def watch(
        self, call: Call, run: Callable[[list[Any]], Output], operands: list[Any]
    ) -> Output:
        """Run a call of a `custom_rule` between two taps."""
        self._watched.add(call.name)
        waiting: list[Step] = []

        def enter(cotangents: list[Cotangent]) -> None:
            self._steps.append(Step(call.name, cotangents))
            waiting.append(self._steps[-1])

        def leave(cotangents: list[Cotangent]) -> None:
            if waiting:
                waiting.pop(0).returned = cotangents

        arguments = call.arguments(operands)
        paths = leaf_paths(arguments.args, "args") + leaf_paths(arguments.options)
        # Rules that a rule calls for its value are part of that one step.
        with _settings.observer(None):
            output = run(_tap(operands, call.inputs.pick(paths), leave))
        paths = output.rest.pick(leaf_paths(output.value(), "output"))
        return Output(_tap(output.arrays, paths, enter), output.rest)


def _tap(
    values: list[Any], paths: list[str], record: Callable[[list[Cotangent]], None]
) -> list[Any]:
    """The identity, which reports the cotangents of the values that have paths."""
    floats, skeleton = split(values[: len(paths)], is_differentiable)
    names = skeleton.pick(paths)

    def chainrax_tap(*floats: Any) -> tuple[Any, ...]:
        return floats

    tap = jax.custom_jvp(chainrax_tap)

    def pull(_: Any, cotangents: Sequence[Any], *, moving: list[str]) -> list[Any]:
        def report(used: dict[str, Any]) -> None:
            record([Cotangent.of(name, used[name]) for name in moving if name in used])

        pairs = zip(moving, cotangents, strict=True)
        used = {name: ct for name, ct in pairs if ct is not None}
        jax.debug.callback(report, used, ordered=False)
        jax.effects_barrier()
        return list(cotangents)

    def jvp(primals: Any, tangents: Any) -> Any:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        parts = [tangents[index] for index in moving]
        watched = LinearMap(
            TAP,
            lambda _, parts: list(parts),
            functools.partial(pull, moving=[names[index] for index in moving]),
            0,
            tuple(map(jax.typeof, parts)),
        )
        return primals, tuple(replaced(tangents, moving, watched(*parts)))

    tap.defjvp(jvp, symbolic_zeros=True)
    return skeleton.fill(tap(*floats)) + values[len(paths) :]
