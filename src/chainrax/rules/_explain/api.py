"""`explain`: run a backward pass, and say what happened in it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from chainrax._support.jax_internals import NEEDS_VALUES, operation_name
from chainrax._support.leaves import FloatFunction, is_differentiable, replaced, split
from chainrax._support.messages import name_of
from chainrax._support.paths import leaf_paths
from chainrax._support.validation import require_function
from chainrax.rules import _settings
from chainrax.rules._differentiate import require_floats
from chainrax.rules._explain import tape
from chainrax.rules._explain.report import Cotangent, Explanation, Remark, Step
from chainrax.rules._lowering.call import Call, Output
from chainrax.rules._lowering.linear_primitive import LinearMap

_TAP = "chainrax_tap"


class _Recorder:
    """Collects the cotangents that enter and leave each rule."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.remarks: list[Remark] = []
        self.own: set[str] = {_TAP}

    def cast(self, rule: str, path: str, found: Any, expected: Any) -> None:
        message = (
            f"The precision changes in the rule of {rule}: its tangent for {path} is "
            f"{found}, and was cast to {expected}."
        )
        self.remarks.append(Remark("precision", message))

    def watch(
        self, call: Call, run: Callable[[list[Any]], Output], operands: list[Any]
    ) -> Output:
        self.own.add(call.name)
        waiting: list[Step] = []

        def enter(cotangents: list[Cotangent]) -> None:
            self.steps.append(Step(call.name, cotangents))
            waiting.append(self.steps[-1])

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
            _TAP,
            lambda _, parts: list(parts),
            functools.partial(pull, moving=[names[index] for index in moving]),
            0,
            tuple(map(jax.typeof, parts)),
        )
        return primals, tuple(replaced(tangents, moving, watched(*parts)))

    tap.defjvp(jvp, symbolic_zeros=True)
    return skeleton.fill(tap(*floats)) + values[len(paths) :]


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Run the backward pass of `f` and describe it. Print the result.

    It lists the hand-written rules in the order in which they ran, with their
    cotangents, and the gradient of each float leaf. It points at the first NaN or
    infinity, at changes of precision, and at where the gradient becomes all zeros.
    A value that is not a scalar gets a cotangent of ones. Call it outside `jit`.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> report = cr.explain(lambda x: jnp.sqrt(x).sum(), jnp.zeros(2))
        >>> print(report.findings[0].message)
        The first infinity of the backward pass comes from sqrt at ...
    """
    require_function("explain", f, "explain(f, *args)")
    name = name_of(f)
    require_floats(f"explain of {name}", args, "args")
    flat = FloatFunction(functools.partial(f, **kwargs), args)
    floats = list(map(jnp.asarray, flat.point))
    paths = flat.inputs.pick(leaf_paths(args, "args"))
    recorder = _Recorder()
    with _settings.observer(recorder):
        try:
            closed = jax.make_jaxpr(flat)(floats)
        except NEEDS_VALUES:
            outputs, pull = jax.vjp(flat, floats)
            (gradients,) = pull(list(map(jnp.ones_like, outputs)))
        else:
            gradients = _sweep_back(closed, floats, recorder)
    jax.effects_barrier()
    leaves = list(map(Cotangent.of, paths, gradients))
    findings = _conclude(recorder, leaves, dict(zip(paths, floats, strict=True)))
    return Explanation(name, recorder.steps, leaves, findings)


def _sweep_back(closed: Any, floats: list[Any], recorder: _Recorder) -> list[Any]:
    inputs = [tape.Node(value, active=True) for value in floats]
    operations: list[tape.Operation] = []
    for output in tape.run_forward(closed, inputs, operations):
        output.receive(jnp.ones_like(output.value))
    for operation in reversed(operations):
        try:
            pulled = tape.pull_back(operation)
        except Exception as error:
            error.add_note(
                f"explain: raised in the backward pass of {operation.label}."
            )
            raise
        if not pulled:
            continue
        for node, cotangent in pulled:
            node.receive(cotangent)
        cotangents = [cotangent for _, cotangent in pulled]
        recorder.remarks += tape.judge(operation, cotangents)
        recorder.remarks += tape.precision_changes(operation.eqn, operation.label)
        name = operation_name(operation.eqn)
        if (
            operation.eqn.primitive.name == "custom_vjp_call"
            and name not in recorder.own
        ):
            received = [
                n.cotangent for n in operation.outputs if n.cotangent is not None
            ]
            recorder.steps.append(
                Step(
                    name,
                    [Cotangent.of("output", cotangent) for cotangent in received],
                    [Cotangent.of("input", cotangent) for cotangent in cotangents],
                )
            )
    gradients = [
        jnp.zeros_like(n.value) if n.cotangent is None else n.cotangent for n in inputs
    ]
    values = [node.value for node in operations[-1].outputs] if operations else []
    if not tape.is_finite(gradients + values) and (
        fault := tape.first_forward_fault(operations)
    ):
        recorder.remarks.insert(0, fault)
    return gradients


def _conclude(
    recorder: _Recorder, leaves: list[Cotangent], inputs: dict[str, Any]
) -> list[Remark]:
    """The remarks that matter, given how the gradients came out."""
    remarks = list(dict.fromkeys(recorder.remarks))

    def of_kind(kind: str) -> list[Remark]:
        return [remark for remark in remarks if remark.kind == kind]

    nonfinite_paths = [leaf.path for leaf in leaves if not math.isfinite(leaf.norm)]
    nonfinite = [
        Remark("nonfinite", f"{path} holds a NaN or an infinity from the start.")
        for path, value in inputs.items()
        if nonfinite_paths and not tape.is_finite([value])
    ][:1] + of_kind("nonfinite")[: 2 if nonfinite_paths else 1]
    if nonfinite_paths and not nonfinite:
        message = f"The gradient of {nonfinite_paths[0]} holds a NaN or an infinity."
        nonfinite = [Remark("nonfinite", message)]
    dead = [leaf.path for leaf in leaves if leaf.norm == 0 and 0 not in leaf.shape]
    # A penalty on the weights can hide a dead relu from the leaves.
    zero = [r for r in of_kind("zero") if dead or r.is_dead_relu]
    if dead and not zero:
        message = f"The gradient is all zeros for {', '.join(dead)}."
        zero = [Remark("zero", message)]
    return nonfinite + of_kind("precision") + zero
