"""How JAX represents a `custom_jvp` or a `custom_vjp`. No other file knows.

There are two forms. The classic one has a primitive for each kind of rule. Under the
upgrade flags `jax_custom_jvp3` and `jax_custom_vjp3`, a call is a hijax equation.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import ad, partial_eval

from chainrax._support.jax_internals.jaxprs import (
    Equation,
    Jaxpr,
    called_jaxpr,
    closed_parts,
    expansion,
    hijax_operator,
    interpret,
    primitive_name,
    trace,
)
from chainrax._support.jax_internals.source import Frame
from chainrax._support.jax_internals.traces import (
    DIFFERENTIATING_TRACES,
    is_eager,
    is_tracer,
    running_transforms,
)

T = TypeVar("T")
Kind = Literal["jvp", "vjp"]

# By the name of the classic primitive, or of the hijax operator's class.
_KINDS: dict[str, Kind] = {
    "custom_jvp_call": "jvp",
    "custom_vjp_call": "vjp",
    "CustomJVPTraced": "jvp",
    "CustomVJPTraced": "vjp",
}


def _classes(classic: type[Any], flag: str) -> tuple[type[Any], ...]:
    """The classes of what a decorator makes, with its upgrade flag off and on."""
    # Later versions read the flag at each call, and have one class.
    if "__new__" not in vars(classic):
        return (classic,)
    # The second class has no public name.
    with jax.config._value_holders[flag](True):  # type: ignore[operator]
        return classic, type(classic(lambda: None))


JVP_CLASSES = _classes(jax.custom_jvp, "jax_custom_jvp3")
VJP_CLASSES = _classes(jax.custom_vjp, "jax_custom_vjp3")
CLASSES = JVP_CLASSES + VJP_CLASSES
"""Each call of a function with a rule goes through `__call__` of just one of these."""
MODULES = tuple(dict.fromkeys(kind.__module__ for kind in CLASSES))
"""Where JAX defines the wrappers that it puts around a rule's functions."""


def functions_of(rule: Any) -> list[Callable[..., Any] | None]:
    """Of an instance of `CLASSES`, the function and then its jvp, or its bwd and fwd.

    What has not been defined yet is None.
    """
    is_classic = isinstance(rule, jax.custom_jvp | jax.custom_vjp)
    function = rule.fun if is_classic else rule.f
    if isinstance(rule, VJP_CLASSES):
        return [function, rule.bwd, rule.fwd]
    return [function, rule.jvp if is_classic else rule.jvp_fun]


def nondiff_argnums(rule: Any) -> frozenset[int]:
    """The arguments that get no tangent. Empty for all but instances of `CLASSES`."""
    if isinstance(rule, jax.custom_jvp | jax.custom_vjp):
        return frozenset(rule.nondiff_argnums)
    return frozenset(vars(rule)["static_argnums"] if isinstance(rule, CLASSES) else ())


def custom_vjp(function: Callable[..., Any]) -> jax.custom_vjp[Any]:
    """`jax.custom_vjp(function)`, in a form that can take symbolic zeros.

    The second class of the versions that have two raises for them in some transforms.
    """
    rule = object.__new__(jax.custom_vjp)
    jax.custom_vjp.__init__(rule, function)
    return rule


def _operator(eqn: Equation) -> Any:
    """The hijax operator, inside the wrappers that `vmap` adds in older versions."""
    operator = hijax_operator(eqn)
    while type(operator).__name__ == "VmapOf":
        operator = operator.prim
    return operator


def rule_kind(eqn: Equation) -> Kind | None:
    """Which kind of function with a rule the equation calls, if it calls one."""
    operator = _operator(eqn)
    name = eqn.primitive.name if operator is None else type(operator).__name__
    return _KINDS.get(name)


def has_rule(eqn: Equation) -> bool:
    """Whether the equation calls a `custom_jvp` or `custom_vjp` function."""
    return rule_kind(eqn) is not None


def _function_jaxpr(eqn: Equation) -> Jaxpr:
    operator = _operator(eqn)
    return eqn.params["call_jaxpr"] if operator is None else operator.traced.jaxpr


def body_of(eqn: Equation) -> Jaxpr | None:
    """What a call runs on its operands, be it a plain one or one with a rule."""
    if not has_rule(eqn):
        return called_jaxpr(eqn)
    body = _function_jaxpr(eqn)
    # `checkpoint` adds operands that only the rule reads, and `vmap` may add an axis.
    is_wrapped = _operator(eqn) is not hijax_operator(eqn)
    fits = not is_wrapped and len(body.in_avals) == len(eqn.invars)
    return body if fits else expansion(eqn)


def operation_name(eqn: Equation) -> str:
    """The primitive's name, or for a function with a rule the function's."""
    return definition(eqn).function if has_rule(eqn) else primitive_name(eqn)


def definition(eqn: Equation) -> Frame:
    """Where the function of an equation that has a rule is defined."""
    info = closed_parts(_function_jaxpr(eqn))[0].debug_info
    operator = _operator(eqn)
    name = info.func_name if operator is None else operator.traced.fun_name
    return Frame(info.func_filename or "", info.func_lineno or 0, name)


def keeping_pullback_lines(eqn: Equation) -> Mapping[str, Any]:
    """A rule's parameters, with which its pullback's equations name their own lines.

    Before JAX 0.12, those of a `custom_vjp` all name the line that called the function.
    """
    if "bwd" not in eqn.params or jax.__version_info__ >= (0, 12):
        return eqn.params
    original = eqn.params["bwd"]

    def backward(*operands: Any) -> Any:
        with source_info_util.user_context(None):  # This makes a copy to change.
            source_info_util.current().traceback = None
            return original.call_wrapped(*operands)

    wrapped = linear_util.wrap_init(backward, debug_info=original.debug_info)
    return {**eqn.params, "bwd": wrapped}


def custom_vjp_is_exact(operands: Sequence[object]) -> bool:
    """Whether a `custom_vjp` called now is sure to learn what is differentiated.

    A rule needs that to skip thunks, and to refuse only what is truly asked for.
    """
    if _would_trace_eagerly(operands):
        return False
    # The new `checkpoint` tells a rule that every operand is differentiated.
    if _is_on("jax_remat3") and not is_eager():
        return False
    return not _shares_residual_layout(operands)


def _shares_residual_layout(operands: Sequence[object]) -> bool:
    """Whether all derivatives of a `custom_vjp` call made now would share one layout.

    Before JAX 0.12.2, a call that is stored in a jaxpr has a single slot for the
    structure of its residuals. Each differentiation empties and overwrites it, on any
    thread and for any choice of operands.
    """
    if jax.__version_info__ >= (0, 12, 2):
        return False
    # Those versions can no longer change, so their private attributes are safe to read.
    values: list[Any] = list(operands)
    for running in running_transforms():
        own = [x for x in values if is_tracer(x) and x._trace is running]
        if type(running).__name__ in DIFFERENTIATING_TRACES:
            if any(not isinstance(x.tangent, ad.Zero) for x in own):
                return False
        elif type(running).__name__ == "BatchTrace":
            values += [x.val for x in own]
        else:
            return type(running).__name__ != "EvalTrace"
    return True


def refuses_forward_mode(error: Exception) -> bool:
    """Whether JAX raised this for `jvp` of a `custom_vjp` function."""
    return isinstance(error, TypeError) and "forward-mode autodiff" in str(error)


def _is_on(flag: str) -> bool:
    return bool(getattr(jax.config, flag, False))


def _would_trace_eagerly(operands: Sequence[Any]) -> bool:
    """Whether JAX would trace a function with a rule, though its values are known.

    The hijax form always does. So it refuses a function that branches in Python, and
    its derivative keeps alive all the arrays that the function captured.
    """
    return (
        (_is_on("jax_custom_jvp3") or _is_on("jax_custom_vjp3"))
        and is_eager()
        and all(x.to_concrete_value() is not None for x in operands if is_tracer(x))
    )


def call_with_jvp(
    function: Callable[..., T],
    jvp: Callable[[Sequence[Any], Sequence[Any]], tuple[T, T]],
    operands: Sequence[Any],
) -> T:
    """Call `function` as a `custom_jvp` whose rule takes and gives symbolic zeros."""
    if not _would_trace_eagerly(operands):
        return _call_traced(function, jvp, operands)
    structures = []

    def run(*values: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*values))
        structures.append(structure)
        return leaves

    def differentiate(values: Sequence[Any], tangents: Sequence[Any]) -> Any:
        value, change = jvp(values, tangents)
        leaves, structure = jax.tree.flatten(value)
        structures.append(structure)
        return leaves, jax.tree.leaves(change)

    leaves = _eager_p.bind(*operands, run=run, jvp=differentiate)
    return jax.tree.unflatten(structures[-1], leaves)


def _call_traced(
    function: Callable[..., T], jvp: Callable[..., tuple[T, T]], operands: Sequence[Any]
) -> T:
    _keep_rules_in_scan()
    rule = jax.custom_jvp(function)
    rule.defjvp(jvp, symbolic_zeros=True)
    return rule(*operands)


class _EagerRule(core.Primitive):
    """A `custom_jvp` that only runs and is differentiated, and so is never traced."""

    def bind(self, *operands: Any, **params: Any) -> Any:
        if _would_trace_eagerly(operands):
            return super().bind(*operands, **params)
        # An audit replays under `jit` what a program did eagerly.
        return _call_traced(params["run"], params["jvp"], operands)


def _eager_jvp(values: Any, tangents: Any, *, run: Any, jvp: Any) -> Any:
    given = [SymbolicZero(t.aval) if type(t) is ad.Zero else t for t in tangents]
    results, changes = jvp(values, given)
    return results, [ad.Zero(t.aval) if type(t) is SymbolicZero else t for t in changes]


_eager_p = _EagerRule("chainrax_eager_rule")
_eager_p.multiple_results = True
_eager_p.def_impl(lambda *values, run, jvp: run(*values))
ad.primitive_jvps[_eager_p] = _eager_jvp


@functools.cache
def _keep_rules_in_scan() -> None:
    """Mend a fault of JAX before 0.12, for this package's own `custom_jvp` calls.

    To differentiate a `scan`, JAX moves what all turns share out of the loop. It does
    so by partial evaluation, which there replaces a `custom_jvp` by its body. A second
    derivative then ignores the rule without a word. JAX offers no hook for that, but
    these versions can no longer change, so the one method is wrapped.
    """
    if jax.__version_info__ >= (0, 12):
        return
    inner: Any = inspect.getmodule(partial_eval.JaxprTracer)
    kind, positional_effects = inner.JaxprTrace, inner.core.positional_effects
    original, package = kind.process_custom_jvp_call, str(Path(__file__).parents[2])

    def process(self: Any, primitive: Any, *call: Any, **options: Any) -> Any:
        function, jvp, operands = call
        is_ours = (jvp.debug_info.func_filename or "").startswith(package)
        is_known = all(self.to_jaxpr_tracer(x).is_known() for x in operands)
        if is_known or not (is_ours and _is_hoisting()):
            return original(self, primitive, *call, **options)
        # Stored whole, as these versions store any other primitive.
        whole = functools.partial(primitive.bind, subfuns=(function, jvp), **options)
        jaxpr, captured = trace(whole, list(map(jax.typeof, operands)))

        def store(eqn: Equation, values: list[Any]) -> Sequence[Any]:
            return self.default_process_primitive(eqn.primitive, values, eqn.params)

        return interpret(jaxpr, [*captured, *operands], store, lambda x, _: x)

    def types(*avals: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        return call_jaxpr.out_avals, positional_effects(call_jaxpr)

    core.primitives.custom_jvp_call_p.def_effectful_abstract_eval(types)
    kind.process_custom_jvp_call = process


def _is_hoisting() -> bool:
    """Other partial evaluation finds a linear part, and must still open a rule."""
    stack = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "_scan_known_hoisting" for frame, _ in stack)
