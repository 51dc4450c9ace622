"""All use of JAX's unstable interfaces, apart from the definitions of primitives.

When a new JAX breaks chainrax, this is the file to open.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import ad, partial_eval

Aval: TypeAlias = Any
"""What `jax.typeof` returns: a shape, a dtype and a place on a mesh."""
Jaxpr: TypeAlias = Any
"""A traced function, with or without its constants. JAX 0.12 merged the two kinds."""
Equation: TypeAlias = Any
"""One operation of a jaxpr."""
MeshAxes: TypeAlias = frozenset[Hashable]
T = TypeVar("T")

NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
"""What tracing raises for code that runs only on concrete arrays."""

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",  # The later name of closed_call.
    "remat2": "jaxpr",
}
_CALLS_WITH_RULES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_DIFFERENTIATING_TRACES = {"JVPTrace", "LinearizeTrace"}
_EAGER_TRACES = {*_DIFFERENTIATING_TRACES, "JaxprTrace", "EvalTrace"}

# Only a short cut: make_jaxpr goes through jit, which takes as long as tracing a small
# rule. JAX means to remove it, and `vars` does not find it once it is deprecated.
_trace_directly = vars(partial_eval).get("trace_to_jaxpr_dynamic")
_DEBUG_INFO = jax.api_util.debug_info("a rule", lambda: None, (), {})._replace(
    func_src_info="chainrax", arg_names=None, result_paths=None
)


_ANY_ARGUMENTS = inspect.signature(lambda *operands: None)


def spare_inspection(function: Any) -> None:
    """Tell JAX about a function of `*operands`, which it else inspects in each call.

    That takes a seventh of the time of tracing a small rule.
    """
    code = function.__code__
    place = f"{function.__name__} at {code.co_filename}:{code.co_firstlineno}"
    function.__signature__ = _ANY_ARGUMENTS
    function.__fun_debug_info__ = _DEBUG_INFO._replace(func_src_info=place)


def is_tracer(leaf: object) -> bool:
    """Whether `leaf` belongs to a running transform."""
    return isinstance(leaf, jax.core.Tracer)


def is_ref(leaf: object) -> bool:
    """Whether `leaf` is a mutable `jax.Ref`, traced or not."""
    return isinstance(leaf, jax.Ref)


def is_staging() -> bool:
    """Whether operations on concrete arrays are being traced, as under `jit`."""
    return is_tracer(jax.lax.neg(np.float32(0)))


def _running_transforms() -> Iterator[Any]:
    """The traces that an operation would pass through now, innermost first."""
    trace = core.find_top_trace(())
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_eager() -> bool:
    """Whether operations run at once: nothing but differentiation is going on."""
    return all(type(t).__name__ in _EAGER_TRACES for t in _running_transforms())


def is_top_level() -> bool:
    """Whether no transform at all is running."""
    return type(core.find_top_trace(())).__name__ == "EvalTrace"


class StagingTrace:
    """The innermost trace that is making a jaxpr now, such as that of a `jit`."""

    def __init__(self) -> None:
        traces = _running_transforms()
        own = next((t for t in traces if type(t).__name__ == "DynamicJaxprTrace"), None)
        self._trace = None if own is None else weakref.ref(own)

    def has_outlived(self, values: Iterable[object]) -> bool:
        """Whether it has ended, and one of its tracers is among `values`.

        JAX does not notice that until it compiles, and then cannot name the cause.
        """
        own = self._trace and self._trace()
        if own is None or any(own is trace for trace in _running_transforms()):
            return False
        return any(getattr(x, "_trace", None) is own for x in values if is_tracer(x))


def outside_linearization(values: Sequence[object]) -> AbstractContextManager[Any]:
    """For work on `values` alone, skip the trace that picks out a JVP's linear part.

    That trace wraps even known arrays, and a closure would keep them past its end.
    """
    trace: Any = core.find_top_trace(())
    if type(trace).__name__ != "JaxprTrace" or any(
        type(value).__name__ == "JaxprTracer" for value in values
    ):
        return nullcontext()
    return core.set_current_trace(trace.parent_trace)


def shares_residual_layout(operands: Sequence[object]) -> bool:
    """Whether all derivatives of a `custom_vjp` call made now would share one layout.

    Before JAX 0.12.2, a call that is stored in a jaxpr has a single slot for the
    structure of its residuals. Each differentiation empties and overwrites it, on any
    thread and for any choice of operands.
    """
    if jax.__version_info__ >= (0, 12, 2):
        return False
    # Those versions can no longer change, so their private attributes are safe to read.
    values: list[Any] = list(operands)
    for trace in _running_transforms():
        own = [x for x in values if is_tracer(x) and x._trace is trace]
        if type(trace).__name__ in _DIFFERENTIATING_TRACES:
            if any(not isinstance(x.tangent, ad.Zero) for x in own):
                return False
        elif type(trace).__name__ == "BatchTrace":
            values += [x.val for x in own]
        else:
            return type(trace).__name__ != "EvalTrace"
    return True


def zeros_of(aval: Aval) -> jax.Array:
    """Zeros of a type, and so with its sharding."""
    return ad.zeros_like_aval(aval)


def refuses_forward_mode(error: Exception) -> bool:
    """Whether JAX raised this for `jvp` of a `custom_vjp` function."""
    return isinstance(error, TypeError) and "forward-mode autodiff" in str(error)


def refuses_symbolic_zeros(error: Exception) -> bool:
    """Whether an eager `shard_map` raised this for a rule with symbolic zeros."""
    return "symbolic_zeros support with shard_map" in str(error)


def lacks_axis_name(error: Exception) -> bool:
    """Whether JAX raised this for a collective outside its `vmap` or `shard_map`."""
    return "unbound axis name" in str(error).lower()


def refuses_tangent_structure(error: Exception) -> bool:
    """Whether `jax.jvp` raised this for tangents that are unlike their primals."""
    return "arguments to jax.jvp must have the same tree structure" in str(error)


def trace(
    function: Callable[..., Sequence[Any]], avals: Sequence[Aval]
) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr of what `function` captured and then its inputs, and what it captured.

    The jaxpr holds no constant, so it may outlive the tracers among them.
    """
    if _trace_directly is None:
        jaxpr, constants = _parts(jax.make_jaxpr(function)(*avals))
    else:
        wrapped = linear_util.wrap_init(function, debug_info=_DEBUG_INFO)
        jaxpr, _, constants = _trace_directly(wrapped, avals)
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
    needed, kept = {id(atom) for atom in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return jaxpr.replace(eqns=kept[::-1])


def without_effects(jaxpr: Jaxpr, is_dropped: Callable[[Equation], bool]) -> Jaxpr:
    """A jaxpr less some equations at any depth, which have all its effects."""

    def inside(value: Any) -> Any:
        if isinstance(value, tuple) and any(hasattr(x, "eqns") for x in value):
            return getattr(value, "_make", tuple)(map(inside, value))
        if not (hasattr(value, "eqns") and value.effects):
            return value
        body, constants = _parts(value)
        eqns = [stripped(eqn) for eqn in body.eqns if not is_dropped(eqn)]
        bare = body.replace(eqns=eqns, effects=frozenset())
        return bare if value is body else type(value)(bare, constants)

    def stripped(eqn: Equation) -> Equation:
        if not eqn.effects:
            return eqn
        params = {name: inside(value) for name, value in eqn.params.items()}
        return eqn.replace(params=params, effects=frozenset())

    return inside(jaxpr)


def evaluate(jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Run a jaxpr."""
    return jax.core.eval_jaxpr(*_parts(jaxpr), *inputs)


def _parts(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The equations and their constants."""
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr, getattr(jaxpr, "consts", ())
    return jaxpr.jaxpr, jaxpr.consts  # A ClosedJaxpr, before JAX merged the two.


def bind(
    eqn: Equation, values: Sequence[Any], params: Mapping[str, Any] | None = None
) -> list[Any]:
    """Apply one equation, with its own parameters unless others are given."""
    primitive = eqn.primitive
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
    jaxpr, constants = _parts(jaxpr)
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


def has_rule(eqn: Equation) -> bool:
    """Whether the equation calls a `custom_jvp` or `custom_vjp` function."""
    return eqn.primitive.name in _CALLS_WITH_RULES


def called_jaxpr(eqn: Equation, *, through_rules: bool = False) -> Jaxpr | None:
    """The body of a call such as `jit` or `checkpoint`; None for other equations.

    With `through_rules`, a function with a hand-written rule counts as a call too.
    """
    table = _CALLS | _CALLS_WITH_RULES if through_rules else _CALLS
    key = table.get(eqn.primitive.name)
    return None if key is None else eqn.params[key]


def inner_jaxprs(eqn: Equation) -> list[Jaxpr]:
    """The bodies of a call, a loop or a branch."""
    return list(core.jaxprs_in_params(eqn.params))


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

    jaxpr, _ = _parts(params["jaxpr"])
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
            new = retrace(body, [var.aval for var in _parts(body)[0].invars])
            params[key] = new if isinstance(body, core.Jaxpr) else type(body)(new, ())
    return params


def implementation(eqn: Equation) -> Jaxpr | None:
    """What a primitive does, if it is written in JAX, as those of libraries often are.

    None for JAX's basic operations, and for those that only a compiler can run.
    """
    primitive = eqn.primitive
    module = getattr(getattr(primitive.impl, "func", primitive.impl), "__module__", "")
    if module.startswith("jax.") and (_is_reduction(eqn) or not inner_jaxprs(eqn)):
        return None

    def run(*values: Any) -> Sequence[Any]:
        out = primitive.impl(*values, **eqn.params)
        return out if primitive.multiple_results else [out]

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


def operation_name(eqn: Equation) -> str:
    """The primitive's name, or for a function with a rule the function's."""
    if has_rule(eqn):
        return str(_parts(eqn.params["call_jaxpr"])[0].debug_info.func_name)
    return str(eqn.primitive.name)


class Frame(NamedTuple):
    """One call in the Python stack."""

    file: str
    line: int
    function: str


def frames(eqn: Equation) -> list[Frame]:
    """The stack that made the equation, innermost first, up to the enclosing jaxpr."""
    traceback = eqn.source_info.traceback
    stack = traceback.frames if traceback else ()
    return [Frame(f.file_name, f.line_num, f.function_name) for f in stack]


def definition(eqn: Equation) -> Frame:
    """Where the function of an equation that has a rule is defined."""
    info = _parts(eqn.params["call_jaxpr"])[0].debug_info
    return Frame(info.func_filename or "", info.func_lineno or 0, info.func_name)


def named_scopes(eqn: Equation) -> list[str]:
    """The `jax.named_scope`s around the equation, up to the enclosing jaxpr."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Scope"]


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


def uses_refs(equations: Iterable[Equation]) -> bool:
    """Whether an equation, or one inside it, takes a mutable `jax.Ref`."""
    return any(
        any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars)
        or uses_refs(inner_equations(eqn))
        for eqn in equations
    )


def scan_operands(eqn: Equation, operands: Sequence[T]) -> list[list[T]]:
    """A scan's operands in three groups: constants, first carry, and scanned arrays."""
    if "ft_in" in eqn.params:
        return list(map(list, eqn.params["ft_in"].update(operands).unpack()))
    start = eqn.params["num_consts"]
    stop = start + eqn.params["num_carry"]
    return [list(operands[:start]), list(operands[start:stop]), list(operands[stop:])]


def varying_axes(avals: Iterable[Aval]) -> MeshAxes:
    """The axes of an enclosing `shard_map` along which any of the values differ."""
    return frozenset().union(*(aval.mat.varying for aval in avals))


def vary(value: Any, axes: MeshAxes) -> Any:
    """Mark `value` as differing along `axes`."""
    missing = axes - jax.typeof(value).mat.varying
    if not missing:
        return value
    return jax.lax.pcast(value, tuple(sorted(missing, key=str)), to="varying")


def auto_sharded(function: Callable[..., Any], out_sharding: Any) -> Callable[..., Any]:
    """On an explicit mesh, leave the sharding inside `function` to the compiler."""
    meshes = [sharding.mesh for sharding in jax.tree.leaves(out_sharding)]
    if not meshes or not meshes[0].explicit_axes:
        return function

    def sharded(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(meshes[0]):
            return jax.sharding.auto_axes(
                function, axes=meshes[0].explicit_axes, out_sharding=out_sharding
            )(*operands)

    return sharded
