"""Checking that a pullback returned one tangent for each argument, in their order."""

from collections.abc import Sequence

import jax

from chainrax._support.leaves import PyTree, is_differentiable, is_numeric
from chainrax.rules._errors import RuleError
from chainrax.rules._signature import Arguments, Signature
from chainrax.rules._tangents.markers import NoTangent, is_zero
from chainrax.rules._tangents.matching import Matching
from chainrax.rules._tangents.projection import check_shape


def one_per_argument(
    name: str, signature: Signature, call: Arguments, result: PyTree, wanted: list[bool]
) -> list[PyTree]:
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


_JULIA = "Drop the leading NoTangent(): unlike in Julia, the function gets no tangent."


def _refuse_misplaced(
    where: str, call: Arguments, tangents: list[PyTree], wanted: list[bool]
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
    matched: Matching, args: Sequence[PyTree], tangents: Sequence[PyTree]
) -> None:
    """Match one tangent per argument to the leaves of all arguments."""
    for index, (arg, tangent) in enumerate(zip(args, tangents, strict=True)):
        path = f"args[{index}]"
        if is_numeric(arg) and not is_differentiable(arg) and is_numeric(tangent):
            # One rule serves f(x, 2.0) and f(x, 2), so an integer's tangent is dropped.
            if not is_zero(tangent):
                check_shape(matched, arg, tangent, path)
            tangent = NoTangent()
        matched.add(arg, tangent, path)
