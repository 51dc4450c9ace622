"""Running an rrule, and keeping its pullback until the backward pass."""

import dataclasses
import traceback
import weakref
from collections.abc import Callable, Sequence

import jax
import numpy as np

from chainrax._support.jax_internals.jaxprs import Aval
from chainrax._support.jax_internals.meshes import varying_axes
from chainrax._support.jax_internals.traces import (
    NEEDS_VALUES,
    is_eager,
    is_ref,
    is_tracer,
    outside_linearization,
)
from chainrax._support.leaves import Leaf, PyTree, is_differentiable, is_numeric, split
from chainrax._support.messages import describe
from chainrax.rules._errors import RuleError, inside_rule
from chainrax.rules._late_binding import Bindings
from chainrax.rules._lowering.call import Call
from chainrax.rules._lowering.output import Output, checked_output
from chainrax.rules._lowering.program import stage, with_strong_zeros
from chainrax.rules._lowering.pullback_result import match_arguments, one_per_argument
from chainrax.rules._signature import Arguments, Rule
from chainrax.rules._tangents.markers import NoTangent, NotImplementedTangent
from chainrax.rules._tangents.matching import Matching
from chainrax.rules._tangents.projection import (
    cast,
    checked_leaves,
    missing_error,
    place,
)

Pull = Callable[[Sequence[jax.Array], Sequence[Leaf]], list[Leaf]]
"""Maps residuals, and a cotangent for each float output, to one for each operand.
None stands for zero on both sides."""


@dataclasses.dataclass(frozen=True)
class Pullback:
    """A user's pullback, and the types that its cotangents and its results must have.

    Attributes:
        call: Without its arrays, which only the user's closure may keep alive.
        arguments: Rebuilds the arguments, for their structure.
        wanted: For each leaf of them, whether it is differentiated.
        operand_avals: The type of each operand's cotangent.
        output: The value, with a cotangent type for each float and None elsewhere.
        keeps_missing: Hand on a `not_implemented` tangent, in place of raising.
    """

    function: Callable[..., PyTree]
    selective: bool
    call: Call
    arguments: Callable[[], Arguments]
    wanted: list[bool]
    operand_avals: list[Aval]
    output: Output
    keeps_missing: bool = False

    @property
    def avals(self) -> list[Aval]:
        """The type of each cotangent."""
        return [aval for aval in self.output.arrays if aval is not None]

    def __call__(self, *cotangents: jax.Array) -> list[Leaf]:
        """One cotangent or None for each operand, from one for each float output."""
        call, arguments, remaining = self.call, self.arguments(), iter(cotangents)
        parts = [
            NoTangent() if a is None else next(remaining) for a in self.output.arrays
        ]
        dy = self.output.rest.fill(parts, rest=NoTangent())
        wanted = self._by_argument(self.wanted)
        matched = Matching(call.name, self.wanted)
        with inside_rule(call.name), jax.named_scope(f"{call.name}_pullback"):
            result = self.function(dy, *[tuple(wanted)] * self.selective)
            tangents = one_per_argument(
                call.name, call.signature, arguments, result, wanted
            )
            match_arguments(matched, arguments.args, tangents)
            return self._finish(matched)

    def _by_argument(self, by_leaf: list[bool]) -> list[bool]:
        flags, start = [], 0
        for treedef in self.call.inputs.treedef.children()[0].children():
            flags.append(any(by_leaf[start : start + treedef.num_leaves]))
            start += treedef.num_leaves
        return flags

    def _finish(self, matched: Matching) -> list[Leaf]:
        call, parts = self.call, checked_leaves(matched)
        summable = varying_axes(self.avals)
        finished: list[Leaf] = [None] * len(self.operand_avals)
        for operand, leaf in enumerate(call.inputs.holes):
            # The rest are keywords, which get no tangent.
            if leaf >= len(parts):
                break
            part, path, wanted = parts[leaf], matched.paths[leaf], self.wanted[leaf]
            if isinstance(part, NotImplementedTangent) and wanted:
                if not self.keeps_missing:
                    raise missing_error(call.name, path, part)
                finished[operand] = part
            if is_numeric(part):
                want = self.operand_avals[operand]
                # A tangent that nobody asked for is no reason for strict mode to raise.
                part = cast(part, want.dtype, path, call.on_cast if wanted else None)
                finished[operand] = place(part, want, summable, call.name, path)
        return finished

    def traced(self) -> tuple[Pull, list[jax.Array]]:
        """The pullback as a function that holds no tracer, and its residuals."""
        try:
            program, captured = stage(self, self.avals)
        except NEEDS_VALUES as error:
            error.add_note(
                f"The pullback of {self.call.name} is traced here, so it cannot use a "
                "Python `if` or NumPy on arrays. Use jnp.where or jax.pure_callback."
            )
            raise
        # JAX allows a Ref among the residuals only if it is an argument.
        residuals, refs = split(captured, lambda x: is_tracer(x) or not is_ref(x))
        return lambda stored, cts: program(refs.fill(stored), cts), residuals

    def untraced(self) -> Pull:
        """The user's own closure, which may branch on values or call NumPy."""
        bindings = Bindings([self.function])

        def pull(_: Sequence[jax.Array], cotangents: Sequence[Leaf]) -> list[Leaf]:
            (function,) = bindings.restore([self.function])
            pullback = dataclasses.replace(self, function=function)
            return with_strong_zeros(pullback, self.avals, cotangents)

        return pull


def run_rrule(
    call: Call, rule: Rule, operands: Sequence[jax.Array], perturbed: Sequence[bool]
) -> tuple[Output, Pullback]:
    """Run the forward part of an rrule."""
    wanted, given = call.wanted_leaves(perturbed), call.arguments(operands)
    count = call.signature.count_for_rrule(rule.signature, given)
    keywords = call.signature.keywords_for(rule.signature, given, count)
    (function,) = call.bindings.restore([rule.function])
    # Taken first, since the rule may add to an NNX module.
    arguments = _remember(given, weakly=is_eager())
    with call.running(operands, given), inside_rule(call.name):
        result = function(*given.args[:count], **keywords)
    if not (
        isinstance(result, tuple | list) and len(result) == 2 and callable(result[1])
    ):
        raise RuleError(
            f"{call.name}: the rrule must return (value, pullback), where the pullback "
            f"is a function of the cotangent, but it returned {describe(result)}. End "
            "it with `return value, pullback`."
        )
    output = checked_output(call.name, call.program, result[0], "rrule")
    types = Output(list(map(_cotangent_type, output.arrays)), output.rest)
    avals = list(map(_cotangent_type, operands))
    return output, Pullback(
        result[1],
        rule.selective,
        call.without_arrays(),
        arguments,
        wanted,
        avals,
        types,
    )


def _cotangent_type(leaf: Leaf) -> Aval | None:
    if not is_differentiable(leaf):
        return None
    aval = jax.typeof(leaf)
    return aval if aval.sharding.mesh.empty else aval.to_ct_aval()  # That is slow.


def _remember(arguments: Arguments, *, weakly: bool) -> Callable[[], Arguments]:
    """Keep the arguments. If `weakly`, an array that is freed leaves only its type."""
    if not weakly:
        return lambda: arguments
    given = arguments.given
    arrays, rest = split(arguments.args, _can_be_freed)
    # The stand-in has no memory of its own. Only its shape and dtype are read.
    kept = [
        (weakref.ref(x), np.broadcast_to(np.zeros((), x.dtype), x.shape))
        for x in arrays
    ]

    def recall() -> Arguments:
        leaves = [blank if (x := ref()) is None else x for ref, blank in kept]
        return Arguments(rest.fill(leaves), {}, given)

    return recall


def _can_be_freed(leaf: Leaf) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and isinstance(leaf.dtype, np.dtype) and not is_tracer(leaf)


def forward_pass(
    call: Call,
    rule: Rule,
    operands: Sequence[jax.Array],
    perturbed: Sequence[bool],
) -> tuple[Output, Pull, list[jax.Array]]:
    """An rrule's value, its pullback in a form that JAX can keep, and the residuals.

    If tracing the pullback fails, the error waits for a cotangent: none may ever come.
    """

    def run() -> tuple[Output, Pull, list[jax.Array]]:
        output, pullback = run_rrule(call, rule, operands, perturbed)
        # Nothing is being traced, so the closure can be kept and may use NumPy.
        if is_eager() and not any(map(is_tracer, [*operands, *output.arrays])):
            return output, pullback.untraced(), []
        try:
            return output, *pullback.traced()
        except Exception as error:
            return output, _raising(error, len(operands)), []

    with outside_linearization(operands):
        output, pull, residuals = call.with_captured(operands, run)
    call.refuse_leaked(residuals)
    return output, pull, residuals


def _raising(error: Exception, count: int) -> Pull:
    # A traceback would keep tracers alive, so only its text stays.
    text = "".join(traceback.format_exception(error))
    error.add_note(
        f"Raised while the pullback was traced, in the forward pass:\n{text}"
    )
    error.__traceback__ = error.__cause__ = error.__context__ = None

    def pull(_: Sequence[jax.Array], cotangents: Sequence[Leaf]) -> list[Leaf]:
        if any(cotangent is not None for cotangent in cotangents):
            raise error
        return [None] * count

    return pull
