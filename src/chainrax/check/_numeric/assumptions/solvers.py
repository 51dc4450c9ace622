"""The assumption that an iteration has converged, as an implicit rule takes it to."""

from collections.abc import Mapping, Sequence

import numpy as np

from chainrax.check._numeric import tolerances as tol
from chainrax.check._numeric.assumptions.experiment import Experiment
from chainrax.check._numeric.derivatives import Setup
from chainrax.check._numeric.float64.function import InFloat64
from chainrax.check._problem import FloatLeaf
from chainrax.check._vectors import epsilon, joined


def with_tight_solver(setup: Setup) -> Experiment | None:
    """Shrink the numbers at which loops stop, be they constants or arguments."""
    sides, leaves = (setup.function, setup.rule), setup.problem.leaves
    step_sizes = _step_tolerances(setup.function)
    tolerances = [step_sizes | _thresholds(side, leaves) for side in sides]
    if not any(tolerances):
        return None
    is_rounded = step_sizes and setup.function.traits.constants_eps > tol.DOUBLE
    tightest = tol.TIGHTEST_STEP_NARROW if is_rounded else tol.TIGHTEST
    for factor in tol.TIGHTENINGS:
        factors = [
            {c: min(max(factor, tightest / c), 1) for c in each} for each in tolerances
        ]
        # Both must stay at one point, so an argument counts only if both agree on it.
        arguments = dict(factors[0].items() & factors[1].items())
        function, rule = (
            _scaled(side, leaves, constants, arguments)
            for side, constants in zip(sides, factors, strict=True)
        )
        before, after = (
            np.nan_to_num(joined([*a.at_point, *b.at_point]), posinf=np.pi, nan=np.inf)
            for a, b in (sides, (function, rule))
        )
        if np.array_equal(np.isfinite(before), np.isfinite(after)):
            break
    else:
        return None
    left = tol.SOLVER_ERROR * factor * max(set.union(*tolerances))
    usual = tol.default_rtol(max(epsilon(x.dtype) for x in leaves), loops=True)
    rtol = max(min(left, tol.SOLVER_ERROR_LIMIT), usual, setup.options.rtol or 0)
    problem = setup.problem.at(function.point)
    options = setup.options._replace(rtol=rtol)
    weights = setup.weights * ~_vanishes(setup.function, function)
    return Experiment(
        setup._replace(
            problem=problem,
            function=function,
            rule=rule,
            options=options,
            weights=weights,
        ),
        "solver",
        "A solver stops at its tolerance, and with a tighter one the rule is right. "
        "Tighten it, or pass rtol= to accept its error.",
    )


def _scaled(
    side: InFloat64,
    leaves: Sequence[FloatLeaf],
    constants: Mapping[float, float],
    arguments: Mapping[float, float],
) -> InFloat64:
    """The function with some of its scalars multiplied, each by the factor given."""
    point = [
        x.values * arguments.get(x.values.item(), 1) if x.shape == () else x.values
        for x in leaves
    ]
    factors = np.array([constants.get(c, 1.0) for c in side.traits.scalars])
    return side.changed(point, factors=factors)


def _thresholds(side: InFloat64, leaves: Sequence[FloatLeaf]) -> set[float]:
    """The small numbers that only decide when a loop stops.

    A nudge to one changes no result. But in a bisection neither does a nudge to a
    constant of the equation, so each is also swept. A tolerance then gives the results
    of a turn or two more, and a constant of the equation a new one each time.
    """
    arguments = [x.values.real.item() for x in leaves if x.shape == ()]
    numbers = {*side.traits.scalars, *arguments}
    small = [c for c in numbers if tol.TIGHTEST < c <= tol.LOOSEST]
    if not (small and side.traits.operations & {"while", "scan"}):
        return set()

    def results(factors: Mapping[float, float]) -> bytes:
        return joined(_scaled(side, leaves, factors, factors).at_point).tobytes()

    unchanged = results({})
    compared = {c for c in small if results({c: 1 + tol.NUDGE}) == unchanged}

    def is_in_equation(c: float, factor: float) -> bool:
        others = dict.fromkeys(compared - {c}, factor)
        sweep = [results(others | {c: own}) for own in tol.SWEEP]
        return len(set(sweep)) == len(sweep)

    # In the second round the others are tightened, so that no stair hides a small one.
    for factor in (1, tol.TIGHTENINGS[-1]):
        compared -= {c for c in compared if is_in_equation(c, factor)}
    return compared


def _step_tolerances(function: InFloat64) -> set[float]:
    """An integrator's tolerances also set its steps. They are small round decimals."""
    return {
        c
        for c in (function.traits.scalars if function.traits.adapts_steps else ())
        if tol.TIGHTEST < c <= tol.LOOSEST_STEP
        and abs(float(f"{c:.1e}") / c - 1) <= tol.SINGLE
    }


def with_more_turns(setup: Setup) -> Experiment | None:
    """Run on in each loop of a fixed length, if that changes the value but little."""
    if not setup.function.traits.repeats:
        return None
    function, rule = (
        x.changed(turns=tol.MORE_TURNS) for x in (setup.function, setup.rule)
    )
    before, after = (
        np.nan_to_num(joined(x.at_point), posinf=0, neginf=0)
        for x in (setup.function, function)
    )
    # A loop that moves on is no solver, but a simulation or a stack of layers.
    if (
        not 0
        < np.linalg.norm(after - before)
        <= tol.UNCONVERGED * np.linalg.norm(before)
    ):
        return None
    weights = setup.weights * ~_vanishes(setup.function, function)
    usual = tol.default_rtol(tol.SINGLE, loops=True)
    options = setup.options._replace(rtol=max(usual, setup.options.rtol or 0))
    return Experiment(
        setup._replace(function=function, rule=rule, weights=weights, options=options),
        "solver",
        "A loop stops before it has converged, and with more turns the rule is right. "
        "Iterate further, or pass rtol= to accept its error.",
    )


def _vanishes(loose: InFloat64, tight: InFloat64) -> np.ndarray:
    """Which outputs are only what a solver leaves of a zero, such as its residual.

    Their slopes are those of the solver's error, of which a rule knows nothing.
    """
    before, after = (np.abs(joined(x.at_point)) for x in (loose, tight))
    return after < tol.VANISHING * before
