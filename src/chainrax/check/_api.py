"""The checks that users call."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from chainrax._support.jax_internals import custom_rules
from chainrax._support.leaves import PyTree
from chainrax._support.messages import describe, is_out_of_memory, name_of
from chainrax._support.paths import Patterns
from chainrax._support.validation import require_function
from chainrax.check._held import find_settings, listed
from chainrax.check._pipeline import run_check
from chainrax.check._problem import Options, Problem
from chainrax.check._report import (
    Curve,
    Finding,
    Report,
    Resolution,
    lack_of_memory,
    worst_first,
)
from chainrax.rules import CustomRule, RuleError


def check_rrule(
    f: Callable[..., PyTree],
    /,
    *args: PyTree,
    seed: int = 0,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., PyTree] | None = None,
    fixed: Patterns = None,
    cotangent: PyTree = None,
    directions: PyTree = None,
    rtol: float | None = None,
    atol: float = 0.0,
    order: int = 1,
    curves: bool = False,
    special: bool = False,
    structure: PyTree = None,
) -> Report:
    """Check reverse mode of `f` at `args` against finite differences, leaf by leaf.

    Only float leaves outside frozen layers are perturbed. No option is needed
    for a verdict.

    Args:
        f: Any JAX function, a plain `jax.custom_vjp` included.
        *args: The point; any pytrees.
        seed: Decides the random cotangents and directions.
        kwargs: Keyword arguments for `f`.
        reference: A plain function of the same arguments, whose derivative the rule
            must give in place of that of `f`. Its values may differ.
        fixed: Leaves to leave alone: parts of their paths, such as `"args[1]"` or
            `"bias"`, in which `*` stands for anything; or a predicate on the path.
        cotangent: A tangent of the value, in place of random ones.
        directions: A tuple with one tangent per argument, or a list of such tuples,
            in place of single elements and random signs.
        rtol: The relative error that the rule may have. By default it follows the
            precision.
        atol: An absolute error that the rule may have besides.
        order: 2 also checks the derivative of the rule.
        curves: Also record the error against the step size.
        special: Also check where rules tend to have special cases: with each leaf, and
            one element of it, at 0, 1 and -1, and with each square matrix at the
            identity and at singular ones.
        structure: Check only along the directions that a projector such as
            `Symmetric()` allows. Give one for all leaves that it fits, or a tuple with
            what `ProjectTo` takes for each argument.

    Returns:
        A `Report`. A rule that raises is a finding; a function that raises is not.

    Examples:
        >>> import jax, jax.numpy as jnp, chainrax as cr
        >>> square = jax.custom_vjp(lambda x: x**2)
        >>> square.defvjp(lambda x: (x**2, x), lambda x, dy: (dy * x,))
        >>> report = cr.check_rrule(square, jnp.array([1.0, 2.0]))
        >>> report.status, report.findings[0].path
        ('fail', 'args[0]')
    """
    options = Options(
        True, seed, cotangent, directions, rtol, atol, order, curves, special, structure
    )
    return _check(f, args, kwargs or {}, reference, fixed, options)


def check_frule(
    f: Callable[..., PyTree],
    /,
    *args: PyTree,
    seed: int = 0,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., PyTree] | None = None,
    fixed: Patterns = None,
    cotangent: PyTree = None,
    directions: PyTree = None,
    rtol: float | None = None,
    atol: float = 0.0,
    order: int = 1,
    curves: bool = False,
    special: bool = False,
    structure: PyTree = None,
) -> Report:
    """Check forward mode of `f` at `args`. The options are those of `check_rrule`.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> exp = cr.scalar_rule(lambda y, x: y)(jnp.exp)
        >>> cr.check_frule(exp, 0.5).ok
        True
    """
    options = Options(
        False,
        seed,
        cotangent,
        directions,
        rtol,
        atol,
        order,
        curves,
        special,
        structure,
    )
    return _check(f, args, kwargs or {}, reference, fixed, options)


def _check(
    f: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    kwargs: Mapping[str, Any],
    reference: Callable[..., PyTree] | None,
    fixed: Patterns,
    options: Options,
) -> Report:
    mode = "rrule" if options.reverse else "frule"
    where = f"check_{mode}"
    require_function(where, f, f"{where}(f, *args)")
    if reference is not None:
        require_function(where, reference, f"{where}(f, *args, reference=g)")
    if not isinstance(kwargs, Mapping):
        raise TypeError(
            f"{where}: kwargs must be a dict, but is {describe(kwargs)}. Write "
            "kwargs={name: value}."
        )
    options.validate(where)
    missing: list[str] = []
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        whole = Problem(where, f, args, kwargs, fixed, reference)
        settings = find_settings(whole, reverse=options.reverse)
        while True:
            problem = (
                whole.without(settings + missing) if settings or missing else whole
            )
            try:
                remarks = list(run_check(problem, options))
                break
            except RuleError as error:
                path = problem.own_path(error.path)
                if not isinstance(error, NotImplementedError) or not path:
                    raise
                missing.append(path)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                remarks = [lack_of_memory(error)]
                break
    notes = [f"{x} is marked as not implemented, and was not checked." for x in missing]
    held = {
        "Frozen layers have no gradient, and were not checked": whole.frozen_paths,
        "Not checked, since fixed= names them": whole.fixed_paths,
        "Not checked, since the reference does not take them": whole.unshared_paths,
        "Held fixed, since they are settings of the function": settings,
    }
    notes += [f"{words}: {listed(paths)}." for words, paths in held.items() if paths]
    notes += [x for x in remarks if isinstance(x, str)]
    findings = worst_first(x for x in remarks if isinstance(x, Finding))
    is_one_rule = isinstance(whole.rule, (CustomRule, *custom_rules.CLASSES))
    if findings and findings[0].status == "fail" and not is_one_rule:
        notes.append(
            "If a hand-written rule inside the function is at fault, "
            "cr.audit(f, *args) finds which."
        )
    curves = tuple(x for x in remarks if isinstance(x, Curve))
    faults = [x.fault for x in remarks if isinstance(x, Resolution)]
    resolution = max(faults, default=None)
    return Report(
        name_of(f), mode, options.seed, findings, tuple(notes), curves, resolution
    )


def _require(report: Report) -> None:
    __tracebackhide__ = True
    if not report.ok:
        raise AssertionError(str(report))


def test_rrule(f: Callable[..., PyTree], /, *args: PyTree, **options: Any) -> None:
    """Assert that `check_rrule` passes. An inconclusive check raises too.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.test_rrule(jnp.tanh, jnp.array([0.3, -2.0]))
    """
    __tracebackhide__ = True
    _require(check_rrule(f, *args, **options))


def test_frule(f: Callable[..., PyTree], /, *args: PyTree, **options: Any) -> None:
    """Assert that `check_frule` passes. An inconclusive check raises too.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.test_frule(jnp.tanh, jnp.array([0.3, -2.0]))
    """
    __tracebackhide__ = True
    _require(check_frule(f, *args, **options))


def test_scalar(f: Callable[..., PyTree], /, *args: PyTree, **options: Any) -> None:
    """Assert that a function of numbers passes in every mode that it has.

    Python integers count as floats here. Complex ones are moved along both axes.

    Examples:
        >>> import jax.numpy as jnp, chainrax as cr
        >>> cr.test_scalar(cr.scalar_rule(lambda y, z: y)(jnp.exp), 1 + 2j)
    """
    __tracebackhide__ = True
    args = tuple(float(x) if type(x) is int else x for x in args)
    for check in checks_for(f, args, options.get("kwargs") or {}):
        _require(check(f, *args, **options))


for _test in (test_rrule, test_frule, test_scalar):
    # pytest would collect them from every file that imports them.
    _test.__test__ = False  # type: ignore[attr-defined]


def checks_for(
    f: Callable[..., PyTree], args: tuple[PyTree, ...], kwargs: Mapping[str, Any]
) -> list[Callable[..., Report]]:
    """The checks for the modes that `f` has rules for."""
    if isinstance(f, CustomRule):
        has_forward = f.forward or f.frule_for(*args, **kwargs) is not None
    else:
        has_forward = isinstance(f, custom_rules.JVP_CLASSES)
    return [check_rrule, check_frule] if has_forward else [check_rrule]
