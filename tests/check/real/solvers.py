"""Solvers and integrators of JAX, Lineax and Diffrax, against exact answers."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import scipy.linalg
import scipy.special
from jax.experimental.ode import odeint
from jax.scipy.sparse.linalg import bicgstab, cg, gmres

from tests.check.real.case import Draws, at, conditional, right, wrong
from tests.check.real.linalg import hermitian_directions

draw = Draws(4)
STIFFNESS = draw.positive_definite(24)
GENERAL = draw.normal(12, 12) + 8 * np.eye(12)
TIMES = at(0, 0.5, 1)


def iterative(title, solver, matrix, x64=False, **options):
    return conditional(
        title,
        lambda b: solver(jnp.asarray(matrix, b.dtype), b, **options)[0],
        draw.normal(len(matrix)),
        reference=lambda b: np.linalg.solve(matrix, b),
        x64=x64,
    )


def divide(linear, y):
    return y / linear(jnp.ones_like(y))


def bisect(f, high, width):
    def halve(bracket):
        low, high = bracket
        middle = (low + high) / 2
        is_below = f(middle) < 0
        return jnp.where(is_below, middle, low), jnp.where(is_below, high, middle)

    return jax.lax.while_loop(lambda b: b[1] - b[0] > width, halve, (0 * high, high))[0]


def cube_root(a, width=1e-5, tangent_solve=divide, moving=False):
    def solve(f, start):
        return bisect(f, start if moving else jnp.full_like(start, 4), width)

    return jax.lax.custom_root(lambda x: x**3 - a, a, solve, tangent_solve)


def lambert_w(a, tangent_solve=divide):
    def newton(f, x):
        return jax.lax.fori_loop(0, 12, lambda _, x: x - f(x) / jax.grad(f)(x), x)

    return jax.lax.custom_root(lambda w: w * jnp.exp(w) - a, a, newton, tangent_solve)


def flow(a, y):
    """The solution of y' = a y at time 1."""
    return scipy.linalg.expm(a) @ y


def by_odeint(a, y, **tolerances):
    times = jnp.asarray(TIMES, y.dtype)
    return odeint(lambda y, t, a: a @ y, y, times, a, **tolerances)[-1]


def by_diffrax(a, y, **options):
    term = diffrax.ODETerm(lambda t, y, a: a @ y)
    return diffrax.diffeqsolve(
        term, diffrax.Bosh3(), 0, 1, 1 / 64, y, a, max_steps=256, **options
    ).ys[0]


def by_lineax(solver, *tags):
    def solve(a, b):
        operator = lineax.MatrixLinearOperator(a, tags)
        return lineax.linear_solve(operator, b, solver).value

    return solve


def system():
    return draw.normal(2, 2) / 2, draw.normal(2)


CASES = [
    iterative("cg", cg, STIFFNESS),
    iterative("cg in float64", cg, STIFFNESS, x64=True),
    iterative("cg to a loose tolerance", cg, STIFFNESS, tol=1e-3),
    iterative("gmres in float64", gmres, GENERAL, x64=True, restart=4),
    iterative("bicgstab", bicgstab, GENERAL),
    conditional(
        "cg with respect to its matrix",
        lambda a, b: cg(a, b)[0],
        draw.positive_definite(3),
        draw.normal(3),
        reference=np.linalg.solve,
        view=hermitian_directions,
    ),
    wrong(
        "custom_linear_solve that is wrongly told of a symmetry",
        lambda a, b: jax.lax.custom_linear_solve(
            lambda x: a @ x, b, lambda _, b: jnp.linalg.solve(a, b), symmetric=True
        ),
        draw.invertible(3),
        draw.normal(3),
        reference=np.linalg.solve,
    ),
    right(
        "custom_root with Newton's method",
        lambert_w,
        at(1.5),
        reference=lambda a: scipy.special.lambertw(a).real,
    ),
    conditional("bisection", cube_root, at(3), reference=np.cbrt),
    conditional("bisection in float64", cube_root, at(7), reference=np.cbrt, x64=True),
    conditional(
        "bisection of a bracket that moves",
        lambda a: cube_root(a, 1e-3, moving=True),
        at(2.5),
        reference=np.cbrt,
    ),
    wrong(
        "bisection with no implicit rule",
        lambda a: bisect(
            lambda x: x**3 - jax.lax.stop_gradient(a), jnp.array(4.0), 1e-6
        ),
        at(3),
        reference=np.cbrt,
    ),
    conditional("odeint", by_odeint, *system(), reference=flow),
    conditional("odeint in float64", by_odeint, *system(), reference=flow, x64=True),
    conditional(
        "odeint to a loose tolerance",
        lambda a, y: by_odeint(a, y, rtol=1e-4, atol=1e-4),
        *system(),
        reference=flow,
    ),
    right("diffrax with fixed steps", by_diffrax, *system(), reference=flow),
    conditional(
        "diffrax with adaptive steps and the continuous adjoint",
        lambda a, y: by_diffrax(
            a,
            y,
            stepsize_controller=diffrax.PIDController(1e-5, 1e-5),
            adjoint=diffrax.BacksolveAdjoint(),
        ),
        *system(),
        reference=flow,
    ),
    right(
        "lineax LU",
        by_lineax(lineax.LU()),
        draw.invertible(3),
        draw.normal(3),
        reference=np.linalg.solve,
    ),
    right(
        "lineax least squares",
        by_lineax(lineax.QR()),
        draw.normal(5, 2),
        draw.normal(5),
        reference=lambda a, b: np.linalg.lstsq(a, b)[0],
    ),
    *(
        conditional(
            f"lineax {type(solver).__name__}",
            by_lineax(solver, lineax.positive_semidefinite_tag),
            draw.positive_definite(3),
            draw.normal(3),
            reference=np.linalg.solve,
            view=hermitian_directions,
        )
        for solver in (lineax.Cholesky(), lineax.CG(1e-5, 1e-5))
    ),
]
