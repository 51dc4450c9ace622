"""Making, reading and running jaxprs, whose classes change with JAX."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
from jax.extend import core, linear_util
from jax.interpreters import partial_eval

Aval: TypeAlias = Any
"""What `jax.typeof` returns: a shape, a dtype and a place on a mesh."""
Jaxpr: TypeAlias = Any
"""A traced function, with or without its constants. JAX 0.12 merged the two kinds."""
Equation: TypeAlias = Any
"""One operation of a jaxpr."""
Variable: TypeAlias = Any
"""What an equation takes or makes. Its `aval` is its type."""
AxisData: TypeAlias = Any
"""What a batching rule is told of a `vmap`: its `name`, `size` and mesh axis."""

T = TypeVar("T")


# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",  # The later name of closed_call.
    "remat2": "jaxpr",
}


# Only a short cut: make_jaxpr goes through jit, which takes as long as tracing a small
# rule. JAX means to remove it, and `vars` does not find it once it is deprecated.
_trace_directly = vars(partial_eval).get("trace_to_jaxpr_dynamic")
DEBUG_INFO = jax.api_util.debug_info("a rule", lambda: None, (), {})._replace(
    func_src_info="chainrax", arg_names=None, result_paths=None
)


def trace(
    function: Callable[..., Sequence[Any]], avals: Sequence[Aval]
) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr of what `function` captured and then its inputs, and what it captured.

    The jaxpr holds no constant, so it may outlive the tracers among them.
    """
    if _trace_directly is None:
        jaxpr, constants = closed_parts(jax.make_jaxpr(function)(*avals))
    else:
        wrapped = linear_util.wrap_init(function, debug_info=DEBUG_INFO)
        jaxpr, _, constants = _trace_directly(wrapped, avals)
    # The constants become the first inputs, for which the names no longer fit.
    opened = core.Jaxpr(
        [],
        [*jaxpr.constvars, *jaxpr.invars],
        jaxpr.outvars,
        jaxpr.eqns,
        jaxpr.effects,
        jaxpr.debug_info._replace(arg_names=None),
        jaxpr.is_high,
    )
    return opened, list(constants)


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr from `trace` without the equations, even prints, that no output needs."""
    # JAX's own pruning keeps effects. By id, since a literal has no hash.
    needed, kept = {id(atom) for atom in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1])


def with_effects_rewritten(
    jaxpr: Jaxpr, rewrite: Callable[[Equation], Equation | None], *, disarms: bool
) -> Jaxpr:
    """A copy in which `rewrite` has changed or dropped the equations with effects.

    If it `disarms` all of them, the calls and loops around them have none either.
    """
    cleared: dict[str, Any] = {"effects": frozenset()} if disarms else {}

    def inside(value: Any) -> Any:
        # The branches of a `cond`, or the named parts of a linear solve.
        if isinstance(value, tuple) and any(hasattr(x, "eqns") for x in value):
            return getattr(value, "_make", tuple)(map(inside, value))
        if not (hasattr(value, "eqns") and value.effects):
            return value
        body, constants = closed_parts(value)
        eqns = [opened(eqn) for eqn in map(rewrite, body.eqns) if eqn is not None]
        copy = body.replace(eqns=eqns, **cleared)
        return copy if value is body else type(value)(copy, constants)

    def opened(eqn: Equation) -> Equation:
        if not eqn.effects:
            return eqn
        params = {name: inside(value) for name, value in eqn.params.items()}
        return eqn.replace(params=params, **cleared)

    return inside(jaxpr)


def evaluate(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Run a jaxpr."""
    return jax.core.eval_jaxpr(*closed_parts(jaxpr), *inputs)


def closed_parts(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The equations and their constants."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr, getattr(jaxpr, "consts", ())
    return jaxpr.jaxpr, jaxpr.consts  # A ClosedJaxpr, before JAX merged the two.


def bind(
    eqn: Equation, values: Sequence[Any], params: Mapping[str, Any] | None = None
) -> list[Any]:
    """Apply one equation, with its own parameters unless others are given."""
    primitive = eqn.primitive
    # A rule is stored as jaxprs, but must be bound as functions again.
    options = primitive.get_bind_params(eqn.params if params is None else params)
    with eqn.ctx.manager:
        out = primitive.bind(*values, **options)
    return out if primitive.multiple_results else [out]


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    step: Callable[[Equation, list[T]], Sequence[T]],
    lift: Callable[[Any, Aval], T],
) -> list[T]:
    """Run `step(eqn, operands)` on each equation, and return the outputs.

    `lift(value, aval)` makes an operand of a constant or a literal.
    """
    jaxpr, constants = closed_parts(jaxpr)
    pairs = zip(jaxpr.constvars, constants, strict=True)
    known = {var: lift(value, var.aval) for var, value in pairs}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> T:
        return lift(atom.val, atom.aval) if is_literal(atom) else known[atom]

    for eqn in jaxpr.eqns:
        results = step(eqn, list(map(read, eqn.invars)))
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def is_literal(atom: object) -> bool:
    """Whether an equation's operand is a constant written into it."""
    return isinstance(atom, core.Literal)


def called_jaxpr(eqn: Equation) -> Jaxpr | None:
    """The body of a call such as `jit` or `checkpoint`; None for other equations."""
    if type(operator := hijax_operator(eqn)).__name__ == "RematTraced":
        return operator.jaxpr
    key = _CALLS.get(eqn.primitive.name)
    return None if key is None else eqn.params[key]


def hijax_operator(eqn: Equation) -> Any:
    """The object that says what a hijax equation does; None for other equations.

    JAX is moving `checkpoint`, custom rules and more to hijax. There all share one
    primitive, and the class of this object tells them apart.
    """
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def primitive_name(eqn: Equation) -> str:
    """The name of an equation's operation, as a printed jaxpr shows it."""
    operator = hijax_operator(eqn)
    return str(eqn.primitive.name) if operator is None else type(operator).__name__


def expansion(eqn: Equation) -> Jaxpr:
    """What a hijax equation computes, without its own rules of differentiation."""
    operator = hijax_operator(eqn)
    # Kept with the operator, so that callers may know its equations by identity.
    if "_expansion" not in vars(operator):
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        operator._expansion = jax.make_jaxpr(expand)(*(x.aval for x in eqn.invars))
    return operator._expansion


def expanded(traced: jax.stages.Traced) -> Jaxpr:
    """The trace with each hijax equation opened, if that keeps its signature."""
    jaxpr: Any = traced.jaxpr
    has_own_types = any(x.is_high for x in (*jaxpr.in_avals, *jaxpr.out_avals))
    return jaxpr if has_own_types else traced.lojax.jaxpr


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    """The bodies of a call, a loop or a branch."""
    operator = hijax_operator(eqn)
    params = eqn.params if operator is None else operator.params
    traced = [x.jaxpr for x in params.values() if isinstance(x, jax.stages.Traced)]
    return [*core.jaxprs_in_params(params), *(closed_parts(x)[0] for x in traced)]


def while_parts(eqn: Equation, values: Sequence[T]) -> tuple[Any, Any, list[T]]:
    """A while loop's test and body, each as a jaxpr and its constants; its start."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    test = eqn.params["cond_jaxpr"], values[:first]
    return test, (eqn.params["body_jaxpr"], values[first:second]), list(values[second:])


def is_control_flow(eqn: Equation) -> bool:
    """Whether `rerun_control_flow` takes this equation."""
    return eqn.primitive.name in ("scan", "cond", "custom_linear_solve", "shard_map")


def rerun_control_flow(
    eqn: Equation, values: Sequence[Any], run: Callable[..., list[Any]]
) -> list[Any]:
    """Apply the equation anew, with `run(body, *inputs)` in place of each body."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        branches = [functools.partial(run, body) for body in params["branches"]]
        # The branches for other platforms may not compile on this one.
        for n, names in enumerate(params.get("branches_platforms") or ()):
            if names is None or _platform() in names:
                return branches[n](*values[1:])
        return jax.lax.switch(values[0], branches, *values[1:])
    # Only the solve makes the value. The other parts serve its derivatives.
    if name == "custom_linear_solve":
        sizes = params["const_lengths"]
        constants = values[sizes.matvec + sizes.vecmat :][: sizes.solve]
        return run(params["jaxprs"].solve, *constants, *values[sum(sizes) :])
    body = functools.partial(run, params["jaxpr"])
    if name == "shard_map":
        options = {k: params[k] for k in ("mesh", "in_specs", "out_specs", "check_vma")}
        axes = params["newly_manual_axes"]
        mapped = jax.shard_map(lambda *x: tuple(body(*x)), axis_names=axes, **options)
        return list(mapped(*values))

    # How a scan records its parts changes with JAX, but what is scanned has more axes.
    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(
            a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True)
        )

    jaxpr, _ = closed_parts(params["jaxpr"])
    end, carried = (
        unscanned(eqn.invars, jaxpr.invars),
        unscanned(eqn.outvars, jaxpr.outvars),
    )

    def turn(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*values[: end - carried], *carry, *xs)
        return results[:carried], results[carried:]

    start, xs = list(values[end - carried : end]), list(values[end:])
    carry, ys = jax.lax.scan(turn, start, xs, params["length"], params["reverse"])
    return [*carry, *ys]


def _platform() -> str:
    """The default back end as `lax.platform_dependent` names it."""
    backend = jax.default_backend()
    if backend != "gpu":
        return backend
    return "rocm" if "rocm" in jax.devices()[0].client.platform_version else "cuda"


def _is_reduction(eqn: Equation) -> bool:
    return eqn.primitive.name.startswith(("scatter", "reduce", "select_and_scatter"))


def retrace_reductions(
    eqn: Equation, retrace: Callable[[Jaxpr, list[Aval]], Jaxpr]
) -> dict[str, Any]:
    """The parameters, with `retrace(body, avals)` for each function that combines."""
    params = dict(eqn.params)
    for key, body in eqn.params.items():
        if key.endswith("jaxpr") and body is not None and _is_reduction(eqn):
            new = retrace(body, [var.aval for var in closed_parts(body)[0].invars])
            params[key] = new if isinstance(body, core.Jaxpr) else type(body)(new, ())
    return params


def implementation(eqn: Equation) -> Jaxpr | None:
    """What a primitive does, if it is written in JAX, as those of libraries often are.

    None for JAX's basic operations, and for those that only a compiler can run.
    """
    if hijax_operator(eqn) is not None:
        return expansion(eqn)
    primitive = eqn.primitive
    module = getattr(getattr(primitive.impl, "func", primitive.impl), "__module__", "")
    if module.startswith("jax.") and (_is_reduction(eqn) or not inner_jaxprs(eqn)):
        return None

    def run(*values: Any) -> Sequence[Any]:
        out = primitive.impl(*values, **eqn.params)
        return out if primitive.multiple_results else [out]

    # Many an `impl` only compiles its own primitive, and so tells nothing.
    def recurs(eqns: Iterable[Equation]) -> bool:
        return any(
            (e.primitive is primitive and e.params == eqn.params)
            or recurs(inner_equations(e))
            for e in eqns
        )

    try:
        jaxpr = jax.make_jaxpr(run)(*(var.aval for var in eqn.invars))
        return None if recurs(jaxpr.eqns) else jaxpr
    except Exception:
        return None


def inner_equations(eqn: Equation) -> Iterator[Equation]:
    """The equations one level inside a call, a loop or a branch."""
    for jaxpr in inner_jaxprs(eqn):
        yield from jaxpr.eqns


def uses_refs(equations: Iterable[Equation]) -> bool:
    """Whether an equation, or one inside it, takes a mutable `jax.Ref`."""
    return any(
        any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars)
        or uses_refs(inner_equations(eqn))
        for eqn in equations
    )


def only_repeats(eqn: Equation) -> bool:
    """Whether a scan reads and stacks no array, and so has only its carry."""
    _, carry, scanned = scan_operands(eqn, eqn.invars)
    return not scanned and len(carry) == len(eqn.outvars)


def scan_operands(eqn: Equation, operands: Sequence[T]) -> list[list[T]]:
    """A scan's operands in three groups: constants, first carry, and scanned arrays."""
    # Newer versions record a tree where older ones record two counts.
    if "ft_in" in eqn.params:
        return list(map(list, eqn.params["ft_in"].update(operands).unpack()))
    start = eqn.params["num_consts"]
    stop = start + eqn.params["num_carry"]
    return [list(operands[:start]), list(operands[start:stop]), list(operands[stop:])]
