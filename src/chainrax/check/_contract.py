"""What a rule owes besides the right numbers: to run, its value and its types."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax._support.jax_internals.traces import is_ref
from chainrax._support.leaves import is_differentiable, split
from chainrax._support.messages import describe, first_line, is_out_of_memory
from chainrax.check._blocks import blocks, largest
from chainrax.check._numeric import tolerances as tol
from chainrax.check._problem import Primal, Problem, run_once
from chainrax.check._report import Finding, Remarks, number, percent
from chainrax.check._vectors import (
    Arrays,
    Vectors,
    epsilon,
    index_of,
    on_host,
    to_vector,
)
from chainrax.rules import RuleError, ZeroTangent, zero_tangent


class RuleCall(NamedTuple):
    """One call of the rule in the user's own precision.

    Attributes:
        apply: `Problem.pull` or `Problem.push`, under jit if it works there.
        seeds: The cotangents, or in forward mode the tangents, that the rule got.
        values: The rule's value.
        results: Its cotangents or tangents.
        paths: What each result belongs to.
        eps: The spacing of the coarsest dtype among inputs and outputs.
        jit_error: Why it had to run eagerly, if it had to.
    """

    apply: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]
    seeds: Vectors
    values: Arrays
    results: Arrays
    paths: list[str]
    eps: float
    jit_error: Exception | None


def call_rule(
    problem: Problem, primal: Primal, vectors: Vectors, *, reverse: bool
) -> RuleCall | Finding:
    """Run the rule under jit, or else eagerly. If both raise, that is the finding."""
    apply = problem.pull if reverse else problem.push
    pairs = zip(vectors, primal.outputs if reverse else problem.point, strict=True)
    seeds = [
        vector.reshape(like.shape).astype(like.dtype, copy=False)
        for vector, like in pairs
    ]
    jitted, jit_error = jax.jit(apply), None
    try:
        values, results = run_once(jitted, problem.point, seeds)
        apply = jitted
    except Exception as error:
        if is_out_of_memory(error):
            raise
        jit_error = error
    try:
        if jit_error is not None:
            values, results = jax.block_until_ready(apply(problem.point, seeds))
    except RuleError as error:
        path = problem.own_path(error.path)
        if path and isinstance(error, NotImplementedError):
            raise
        return Finding("fail", "contract", path or error.path, str(error))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # Cotangents that do not fit the rule's own value never reach the rule.
        with contextlib.suppress(Exception):
            values = jax.vjp(problem.function, problem.point)[0]
            if unlike := _unlike(primal.outputs, values, "value"):
                return unlike
        return Finding("fail", "crash", "", f"the rule raised {_summary(error)}")
    if unlike := _unlike(primal.outputs, values, "value"):
        return unlike
    models = problem.point if reverse else primal.outputs
    if unlike := _unlike(models, results, "co" * reverse + "tangent"):
        return unlike
    if all(map(np.array_equal, primal.outputs, values)):
        values = primal.outputs  # One copy less, while vmap needs the memory.
    paths = [leaf.path for leaf in problem.leaves] if reverse else primal.paths
    eps = max(epsilon(x.dtype) for x in (*problem.point, *primal.outputs))
    return RuleCall(apply, seeds, values, results, paths, eps, jit_error)


def _summary(error: Exception) -> str:
    """The first line, and the list that it announces, if any."""
    line, rest = first_line(error), str(error).strip().splitlines()[1:4]
    return " ".join([line, *map(str.strip, rest)]) if line.endswith(":") else line


def _unlike(models: Arrays, arrays: Arrays, what: str) -> Finding | None:
    """JAX notices a result of another structure only under some transforms."""
    if [x.shape for x in models] == [x.shape for x in arrays]:
        return None
    wanted, found = (
        ", ".join(map(describe, x)) or "no float" for x in (models, arrays)
    )
    message = (
        f"the rule's {what} holds {found}, but the function's structure asks for "
        f"{wanted}. Return one array of the same shape for each."
    )
    return Finding("fail", "structure", "", message)


def _worst(a: ArrayLike, b: ArrayLike) -> tuple[int, float]:
    """Where two arrays differ most, and by what part of the larger one's size."""
    a, b = on_host(a), on_host(b)
    place, gap, size = 0, 0.0, 0.0
    for part in blocks(a.size):
        x, y = to_vector(a[part]), to_vector(b[part])
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        gaps = np.where(same, 0, np.nan_to_num(np.abs(x - y), nan=np.inf))
        if gaps.max() > gap:
            place, gap = part.start + int(gaps.argmax()), float(gaps.max())
        size = max(size, largest(x), largest(y))
    return place, gap / (size or 1.0)


def check_value(
    paths: Sequence[str], expected: Arrays, actual: Arrays, rtol: float
) -> Remarks:
    """The rule's value must be the function's."""
    for path, a, b in zip(paths, expected, actual, strict=True):
        element, gap = _worst(a, b)
        if gap > rtol:
            wanted, found = to_vector(a)[element].item(), to_vector(b)[element].item()
            message = (
                f"the rule's value is {number(found, 9)}, but the function's is "
                f"{number(wanted, 9)}. Return the same value."
            )
            index = index_of(element, np.shape(a))
            yield Finding("fail", "value", path, message, index, wanted, found)


def compare_with_reference(primal: Primal, reference: Primal) -> str:
    """A note. A surrogate's values differ on purpose, but a kernel's should not."""
    pairs = list(zip(primal.outputs, reference.outputs, strict=True))
    gap = max(_worst(a, b)[1] for a, b in pairs)
    eps = max(epsilon(y.dtype) for pair in pairs for y in pair)
    note = "The rule was compared with the reference's derivative."
    if gap > tol.ROUNDINGS * tol.SINGLE + tol.default_rtol(eps, loops=False):
        note += f" Their values differ by up to {percent(min(gap, 2))} of the largest."
    return note


def differ(first: Arrays, second: Arrays) -> bool:
    """Whether two calls are further apart than sums in another order would be."""
    eps = max(epsilon(y.dtype) for y in first)
    limit = max(tol.WIDENED_ROUNDINGS * min(eps, tol.SINGLE), 2 * eps)
    return list(map(np.shape, first)) != list(map(np.shape, second)) or any(
        _worst(a, b)[1] > limit for a, b in zip(first, second, strict=True)
    )


def check_repeatable(problem: Problem, primal: Primal) -> Finding | None:
    """Whether the function gives other values when it is traced and called again."""

    def eagerly() -> Arrays:
        """JAX may keep the trace of a rule's function, with one draw in it."""
        return problem.function(list(map(jnp.copy, problem.point)))

    for _ in range(tol.REPEATS):
        again = problem.evaluate().outputs
        if differ(primal.outputs, again) or differ(eagerly(), eagerly()):
            return unrepeatable("function")
    return None


def unrepeatable(who: str) -> Finding:
    """Chance or state in the function, its reference or its rule."""
    message = (
        f"the {who} is not repeatable: its result differs on each call, so finite "
        "differences say nothing. Draw random numbers from a JAX key that is an "
        "argument, and keep no state between calls."
    )
    return Finding("inconclusive", "unrepeatable", "", message)


def check_dtypes(
    problem: Problem, primal: Primal, call: RuleCall, *, reverse: bool
) -> Remarks:
    """Each tangent must have its primal's dtype."""
    models = problem.point if reverse else primal.outputs
    for path, model, result in zip(call.paths, models, call.results, strict=True):
        if result.dtype != model.dtype:
            message = (
                f"the {'co' * reverse}tangent has dtype {result.dtype}, but the primal "
                f"has {model.dtype}. Convert it with .astype."
            )
            yield Finding("fail", "dtype", path, message)


def check_nan(
    problem: Problem, primal: Primal, call: RuleCall, results: Arrays, *, reverse: bool
) -> Iterator[Finding]:
    """No tangent may be NaN, unless an infinity went into it."""
    sources = [
        *map(np.asarray, primal.outputs),
        *(x.values for x in problem.leaves if not reverse),
    ]
    if not all(np.isfinite(array).all() for array in sources):
        return
    models = problem.point if reverse else primal.outputs
    for path, model, result in zip(call.paths, models, results, strict=True):
        if (places := np.flatnonzero(np.isnan(np.asarray(result)))).size:
            message = (
                f"the {'co' * reverse}tangent is NaN, although the value is finite. "
                "Guard the operand of a root, log or division, not only its result."
            )
            yield Finding(
                "fail", "nan", path, message, index_of(places[0], model.shape)
            )


def check_precision(call: RuleCall, precise: Vectors) -> Remarks:
    """Compare the rule in the user's precision with itself in double precision."""
    # A slope that is zero but for rounding has no digits to lose.
    overall = max(map(largest, precise))
    for path, result, exact in zip(call.paths, call.results, precise, strict=True):
        size = largest(exact)
        rounded, limit = on_host(result), float(jnp.finfo(result.dtype).max)
        infinite = np.flatnonzero(np.isinf(rounded))
        overflows = infinite[np.abs(exact[infinite]) < limit / 2]
        if overflows.size:
            message = (
                f"the rule overflows in {result.dtype}, although its result, "
                f"{number(exact[overflows[0]])}, fits. Reorder or widen its arithmetic."
            )
            index = index_of(overflows[0], result.shape)
            yield Finding("fail", "overflow", path, message, index)
        elif tol.DIGITS_LOST < _worst(rounded, exact)[1] < np.inf and size > max(
            tol.SATURATED * overall, tol.ROUNDINGS * call.eps * largest(rounded)
        ):
            yield f"In {result.dtype}, rounding takes most of the result for {path}."


def check_jit(primal: Primal, call: RuleCall) -> Remarks:
    """The rule must work under jit, if the function does."""
    if call.jit_error is not None and primal.traces:
        message = f"the rule does not work under jit: {first_line(call.jit_error)}"
        yield Finding("fail", "jit", "", message)
    elif call.jit_error is not None:
        yield "The function itself does not work under jit."


def _holds_ref(call: RuleCall, point: Arrays) -> bool:
    """Whether the rule has captured a Ref, in which a batch has no room."""
    return any(map(is_ref, jax.make_jaxpr(call.apply)(point, call.seeds).consts))


def check_vmap(problem: Problem, call: RuleCall) -> Remarks:
    """The rule must work under vmap, if the function does."""

    def in_a_batch(point: Arrays, seeds: Arrays) -> Arrays:
        batch = [jnp.stack([seed, -seed]) for seed in seeds]
        return [x[0] for x in jax.vmap(call.apply)(twice(point), batch)[1]]

    def twice(point: Arrays) -> Arrays:
        return [jnp.stack([x, x]) for x in point]

    try:
        results = run_once(in_a_batch, problem.point, call.seeds)
    except Exception as error:
        if is_out_of_memory(error):
            yield "There is not enough memory to try the rule under vmap."
            return
        if _holds_ref(call, problem.point):
            yield "The rule writes to a Ref, so it was not tried under vmap."
            return
        try:
            run_once(
                lambda x: jax.vmap(problem.function.__call__)(twice(x)), problem.point
            )
        except Exception:
            yield "The function itself does not work under vmap."
        else:
            message = f"the rule does not work under vmap: {first_line(error)}"
            yield Finding("fail", "vmap", "", message)
        return
    # Rounding can differ between the two programs, so the largest leaf sets the scale.
    scale = max(largest(on_host(x)) for x in call.results)
    if scale <= call.eps**0.5:
        return
    limit = max(tol.VMAP_GAP, tol.ROUNDINGS * call.eps) * scale
    for path, single, batched in zip(call.paths, call.results, results, strict=True):
        element, gap = _worst(single, batched)
        if not gap:
            continue
        wanted, found = (on_host(x)[element].item() for x in (single, batched))
        if not abs(found - wanted) <= limit:
            message = (
                f"the rule gives {number(wanted)}, but under vmap {number(found)}. "
                "Check how its kernels and callbacks treat a batch."
            )
            index = index_of(element, single.shape)
            yield Finding("fail", "vmap", path, message, index, wanted, found)


# The last two checks call a `custom_rule`'s rules as written, for faults that JAX
# never sees. They have run through the proper call, so an error is only a note.


def check_constants(problem: Problem, rrule: Callable[..., Any]) -> Remarks:
    """An argument without floats must get `NoTangent()`."""
    constants = [
        index
        for index, arg in enumerate(problem.rule_args)
        if jax.tree_util.all_leaves([arg]) and not is_differentiable(arg)
    ]
    if not constants:
        return
    try:
        value, pullback = rrule(*problem.rule_args, **problem.kwargs)
        ones = jax.tree.map(lambda zero: zero + 1, zero_tangent(value))
        try:
            tangents = pullback(ones)
        except TypeError:  # A selective pullback is also told which tangents to make.
            floats = [split(arg, is_differentiable)[0] for arg in problem.rule_args]
            tangents = pullback(ones, tuple(map(bool, floats)))
    except Exception as error:
        yield (
            "The tangents of arguments without floats were not checked: called "
            f"directly, the rrule raised {first_line(error)}"
        )
        return
    shift = len(problem.rule_args) - len(problem.args)
    for index in constants if type(tangents) is tuple else ():
        tangent, path = (*tangents, *[None] * index)[index], f"args[{index - shift}]"
        if isinstance(tangent, ZeroTangent):
            yield f"{path} has no derivative, so NoTangent() fits it better than zero."
        elif is_differentiable(tangent) and np.any(tangent):
            message = (
                "the pullback gives it a tangent, but it is no float. Return "
                "NoTangent() for it, or check the rule with a float there."
            )
            yield Finding("fail", "constant", path, message)


def check_frule_value(
    problem: Problem, primal: Primal, frule: Callable[..., Any], eps: float
) -> Remarks:
    """The frule's own value must be right, though beside an rrule it goes unused."""
    args = problem.rule_args
    try:
        value, _ = frule(args, zero_tangent(args), **problem.kwargs)
    except Exception as error:
        yield (
            "The frule's own value was not checked: called directly, it raised "
            + first_line(error)
        )
        return
    values, _ = split(value, is_differentiable)
    if list(map(np.shape, values)) == list(map(np.shape, primal.outputs)):
        yield from check_value(
            primal.paths, primal.run(problem.point), values, eps**0.5
        )
