"""Running an rrule, and keeping its pullback until the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from chainrax._support.jax_internals import (
    NEEDS_VALUES,
    is_staging,
    is_tracer,
    varying_axes,
)
from chainrax._support.leaves import is_differentiable, is_numeric
from chainrax._support.messages import describe
from chainrax.rules._errors import RuleError, inside_rule
from chainrax.rules._lowering.call import Call
from chainrax.rules._lowering.program import stage, with_strong_zeros
from chainrax.rules._signature import Arguments, Rule, Signature
from chainrax.rules._tangents.markers import NoTangent, NotImplementedTangent, is_zero
from chainrax.rules._tangents.matching import Matching
from chainrax.rules._tangents.projection import (
    cast,
    check_shape,
    checked_leaves,
    missing_error,
    place,
)

Pull = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Maps residuals, and a cotangent for each float output, to one for each operand.
None stands for zero on both sides."""


def run_rrule(
    name: str, signature: Signature, rule: Rule, call: Arguments
) -> tuple[Any, Callable[..., Any]]:
    """Call an rrule, and check that it gives a value and a pullback."""
    count = signature.count_for_rrule(rule.signature, call)
    keywords = signature.keywords_for(rule.signature, call, count)
    with inside_rule(name):
        result = rule.function(*call.args[:count], **keywords)
    if isinstance(result, tuple | list) and len(result) == 2 and callable(result[1]):
        return result[0], result[1]
    raise RuleError(
        f"{name}: the rrule must return (value, pullback), where the pullback is a "
        f"function of the cotangent, but it returned {describe(result)}. End it with "
        "`return value, pullback`."
    )


def one_per_argument(
    name: str, signature: Signature, call: Arguments, result: Any, wanted: list[bool]
) -> list[Any]:
    """What a pullback returned, as exactly one tangent for each argument."""
    where, count = f"{name}: the pullback", len(call.args)
    if result is None:
        raise RuleError(f"{where} returned None. Return one tangent per argument.")
    least = min(call.given, signature.required) if signature.positional else call.given
    least = max(least, 1) if count else 0
    tangents = list(result) if type(result) is tuple else [result]
    if type(result) is list and least > 1:
        tangents = result
    if not least <= len(tangents) <= count:
        if len(tangents) == count + 1 and isinstance(tangents[0], NoTangent):
            fix = _JULIA
        elif count == 1 and isinstance(call.args[0], tuple):
            fix = "Wrap the tangent of a tuple argument once more: ((da, db),)."
        else:
            fix = "Return a tuple with one for each, and NoTangent() for a constant."
        raise RuleError(
            f"{where} returned {len(tangents)} tangent{'s' * (len(tangents) != 1)}, "
            f"but expected {count}, one for each positional argument. {fix}"
        )
    for index in range(len(tangents), count):
        if wanted[index]:
            label = signature.positional[index : index + 1] or [f"args[{index}]"]
            raise RuleError(
                f"{where} returned {len(tangents)} of {count} tangents, and none for "
                f"{label[0]!r}, which is being differentiated. Return a tangent for "
                "it too, or apply chainrax.ignore_derivatives to it.",
                path=f"args[{index}]",
            )
    _refuse_misplaced(where, call, tangents, wanted)
    return tangents + [NoTangent()] * (count - len(tangents))


_JULIA = "Drop the leading NoTangent(): unlike in Julia, the function has no slot."


def _refuse_misplaced(
    where: str, call: Arguments, tangents: list[Any], wanted: list[bool]
) -> None:
    """Catch a tangent that sits one slot off, which would give a zero gradient."""
    empty = [
        i for i, t in enumerate(tangents) if isinstance(t, NoTangent) and wanted[i]
    ]
    if not empty:
        return
    for index, tangent in enumerate(tangents):
        has_floats = any(map(is_differentiable, jax.tree.leaves(call.args[index])))
        is_spare = index >= call.given or not has_floats
        if is_spare and not wanted[index] and is_differentiable(tangent):
            raise RuleError(
                f"{where} gives NoTangent() to args[{empty[0]}], which is being "
                f"differentiated, and a tangent to args[{index}], which is not. Check "
                f"their order. {_JULIA if empty[0] == 0 else ''}".rstrip(),
                path=f"args[{empty[0]}]",
            )


def match_arguments(
    name: str, args: Sequence[Any], tangents: Sequence[Any], wanted: list[bool] | None
) -> Matching:
    """Match one tangent per argument to the leaves of all arguments."""
    matched = Matching(name, wanted)
    for index, (arg, tangent) in enumerate(zip(args, tangents, strict=True)):
        path = f"args[{index}]"
        if is_numeric(arg) and not is_differentiable(arg) and is_numeric(tangent):
            # One rule serves f(x, 2.0) and f(x, 2), so an integer's tangent is dropped.
            if not is_zero(tangent):
                check_shape(matched, arg, tangent, path)
            tangent = NoTangent()
        matched.add(arg, tangent, path)
    return matched


class RruleRun:
    """The forward part of an rrule, run on operands.

    Attributes:
        output: The value.
        avals: The cotangent type of each float in it.
        selects: Whether the pullback depends on which operands are differentiated.
            Known once it has been captured.
    """

    def __init__(
        self,
        call: Call,
        rule: Rule,
        operands: Sequence[jax.Array],
        perturbed: Sequence[bool],
        *,
        keep_missing: bool = False,
    ) -> None:
        self._keep_missing = keep_missing
        self._call, self._rule, self._operands = call, rule, operands
        self._wanted = call.wanted_leaves(perturbed)
        self._arguments = call.arguments(operands)
        with call.running(operands):
            value, self._pullback = run_rrule(
                call.name, call.signature, rule, self._arguments
            )
        self.output = call.checked_output(value, "rrule")
        floats = filter(is_differentiable, self.output.arrays)
        self.avals = [jax.typeof(value).to_ct_aval() for value in floats]
        self.selects = rule.selective

    def capture(self) -> tuple[Pull, list[Any]]:
        """The pullback as a function that holds no tracer, and its residuals."""
        if (
            not any(map(is_tracer, [*self._operands, *self.output.arrays]))
            and not is_staging()
        ):
            return self.pull_directly, []
        try:
            return stage(self._pull, self.avals)
        except NEEDS_VALUES as error:
            error.add_note(
                f"The pullback of {self._call.name} is traced here, so it cannot use a "
                "Python `if` or NumPy on arrays. Use jnp.where or jax.pure_callback."
            )
            raise

    def pull_directly(self, _: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """Run the user's own closure, which may branch on values or call NumPy."""
        return with_strong_zeros(self._pull, self.avals, cotangents)

    def _pull(self, *cotangents: Any) -> list[Any]:
        call, args = self._call, self._arguments.args
        remaining = iter(cotangents)
        dy = self.output.rest.fill(
            [
                next(remaining) if is_differentiable(x) else NoTangent()
                for x in self.output.arrays
            ],
            rest=NoTangent(),
        )
        flags = call.inputs.treedef.children()[0].children()
        by_argument, start = [], 0
        for treedef in flags:
            by_argument.append(any(self._wanted[start : start + treedef.num_leaves]))
            start += treedef.num_leaves
        extra = [tuple(by_argument)] if self._rule.selective else []
        with jax.named_scope(f"{call.name}_pullback"):
            result = self._pullback(dy, *extra)
            tangents = one_per_argument(
                call.name, call.signature, self._arguments, result, by_argument
            )
            matched = match_arguments(call.name, args, tangents, self._wanted)
            self.selects |= matched.delayed
            return self._finish(matched)

    def _finish(self, matched: Matching) -> list[Any]:
        call, parts = self._call, checked_leaves(matched)
        summable = varying_axes(self.avals)
        finished: list[Any] = [None] * len(self._operands)
        for operand, leaf in enumerate(call.inputs.holes):
            if leaf >= len(parts):
                break
            part, path, wanted = parts[leaf], matched.paths[leaf], self._wanted[leaf]
            if isinstance(part, NotImplementedTangent) and wanted:
                if not self._keep_missing:
                    raise missing_error(call.name, path, part)
                finished[operand] = part
            if is_numeric(part):
                primal = matched.primals[leaf]
                part = cast(part, primal, path, call.on_cast if wanted else None)
                finished[operand] = place(part, primal, summable, call.name, path)
        return finished
