"""Running an frule, or deriving one from a pullback."""

from collections.abc import Sequence
from typing import Any

import jax

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.jax_internals.traces import refuses_tangent_structure, zeros_of
from chainrax._support.leaves import (
    Leaf,
    is_differentiable,
    is_numeric,
    split,
    zero_cotangent,
)
from chainrax._support.messages import describe
from chainrax.rules._errors import RuleError, inside_rule
from chainrax.rules._lowering.call import Call
from chainrax.rules._lowering.linear_primitive import Map
from chainrax.rules._lowering.output import Output, checked_output
from chainrax.rules._lowering.program import with_strong_zeros
from chainrax.rules._signature import Rule
from chainrax.rules._tangents.markers import (
    NoTangent,
    NotImplementedTangent,
    ZeroTangent,
)
from chainrax.rules._tangents.matching import Matching
from chainrax.rules._tangents.projection import (
    cast,
    checked_leaves,
    missing_error,
    place,
)


def run_frule(
    call: Call, rule: Rule, operands: Sequence[jax.Array], tangents: Sequence[Any]
) -> tuple[Output, list[Leaf]]:
    """The value and its tangents. None stands for zero on both sides."""
    wanted = call.wanted_leaves([tangent is not None for tangent in tangents])
    arguments = call.arguments(operands)
    (function,) = call.bindings.restore([rule.function])
    count = call.signature.count_for_frule(rule.signature, arguments)
    keywords = call.signature.keywords_for(rule.signature, arguments, count)
    primals = arguments.args[:count]
    floats, skeleton = split(primals, is_differentiable)
    if any(wanted[len(skeleton.leaves) :]):
        flags = jax.tree.unflatten(jax.tree.structure(arguments.args), wanted)
        index = next(
            i for i in range(count, len(flags)) if any(jax.tree.leaves(flags[i]))
        )
        raise call.keyword_error(call.signature.positional[index])
    by_leaf = dict(zip(call.inputs.holes, tangents, strict=False))
    given = [by_leaf.get(index) for index in skeleton.holes]

    def apply(*parts: Any) -> tuple[Output, list[Leaf]]:
        tree = skeleton.fill(parts, rest=NoTangent())
        try:
            with inside_rule(call.name), jax.named_scope(f"{call.name}_frule"):
                fresh = call.arguments(operands) if call.has_state else arguments
                with call.running(operands, fresh):
                    result = function(fresh.args[:count], tree, **keywords)
                return _finish(call, result)
        except TypeError as error:
            if not refuses_tangent_structure(error) or isinstance(error, RuleError):
                raise
            raise RuleError(
                f"{call.name}: jax.jvp refused the frule's tangents. They hold "
                "markers such as NoTangent() for an integer, which JAX does not know. "
                "Call chainrax.frule_via_ad(function, primals, tangents) in its place."
            ) from error

    def run() -> tuple[Output, list[Leaf]]:
        if rule.markers:
            return apply(*(ZeroTangent() if part is None else part for part in given))
        avals = [jax.typeof(leaf).to_tangent_aval() for leaf in floats]
        return with_strong_zeros(apply, avals, given)

    return call.with_captured(operands, run)


def _finish(call: Call, result: Any) -> tuple[Output, list[Leaf]]:
    if not isinstance(result, tuple | list) or len(result) != 2 or result[1] is None:
        raise RuleError(
            f"{call.name}: the frule must return (value, tangent), but it returned "
            f"{describe(result)}. End it with `return y, dy`."
        )
    output = checked_output(call.name, call.program, result[0], "frule")
    matched = Matching(call.name)
    matched.add(output.value(), result[1], "output")
    parts = output.rest.pick(checked_leaves(matched))
    tangents: list[Leaf] = []
    for value, part, path in zip(
        output.arrays, parts, output.rest.pick(matched.paths), strict=True
    ):
        if isinstance(part, NotImplementedTangent):
            raise missing_error(call.name, path, part)
        if is_numeric(part):
            part = cast(part, value.dtype, path, call.on_cast)
            want = jax.typeof(value).to_tangent_aval()
            tangents.append(place(part, want, frozenset(), call.name, path))
        else:
            tangents.append(None)
    return output, tangents


def transposed(name: str, pull: Map, avals: Sequence[Aval]) -> Map:
    """The pushforward that is the transpose of a linear pullback."""

    def push(residuals: Sequence[jax.Array], tangents: Sequence[Any]) -> list[Any]:
        def dense_pull(*cotangents: Any) -> list[Any]:
            pulled = zip(pull(residuals, cotangents), tangents, strict=True)
            return [zero_cotangent(like) if ct is None else ct for ct, like in pulled]

        try:
            examples = (zeros_of(aval.to_ct_aval()) for aval in avals)
            return list(jax.linear_transpose(dense_pull, *examples)(list(tangents)))
        except RuleError:
            raise
        except (NotImplementedError, AssertionError, TypeError, ValueError) as error:
            raise RuleError(
                f"{name}: forward mode cannot be derived, because JAX cannot transpose "
                "the pullback. It must be linear in the cotangent, and may not pass it "
                f"to a callback or a while loop. Write {name}.def_frule instead."
            ) from error

    return push
