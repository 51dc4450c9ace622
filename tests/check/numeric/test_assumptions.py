"""An assumption excuses the difference that it explains, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg

import chainrax as cr
from tests.check.gradient_cases import _rule

pytestmark = pytest.mark.usefixtures("standard_promotion")

SYMMETRIC = np.float32([[4, 1], [1, 3]])
HERMITIAN = np.complex64([[4, 1 + 2j], [1 - 2j, 3]])


def one_percent_off(f):
    return _rule(f, lambda x, dy: (1.01 * jax.vjp(f, x)[1](dy)[0],))


def of_one_triangle(a):
    return lax.linalg.eigh(a, symmetrize_input=False)[1]


def loose_solve(b, tol=1e-2):
    return cg(lambda x: jnp.linspace(1, 4, 20, dtype=b.dtype) * x, b, tol=tol)[0]


def eigenvectors(a):
    return jnp.linalg.eigh(a)[1]


def gamma_draw(shape):
    return jax.random.gamma(jax.random.key(0), shape)


def cube_root(a, width, turns):
    def halve(_, low_and_width):
        low, width = low_and_width
        return jnp.where((low + width) ** 3 < a, low + width, low), width / 2

    return lax.fori_loop(0, turns, halve, (0 * a, width))[0]


@pytest.mark.parametrize(
    ("f", "x", "kind", "option"),
    [
        (of_one_triangle, SYMMETRIC, "symmetric", "structure=cr.Symmetric()"),
        (loose_solve, np.linspace(1, 2, 20, dtype="f4"), "solver", "rtol="),
        (eigenvectors, HERMITIAN, "phase", "cotangent="),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (of_one_triangle, HERMITIAN, "symmetric", "Symmetric(hermitian=True)"),
                (gamma_draw, np.float32(2.5), "sampler", "fixed="),
            ]
        ),
    ],
)
def test_an_assumption_is_named_and_hides_no_fault(f, x, kind, option):
    (finding,) = cr.check_rrule(f, x).findings
    assert (finding.status, finding.kind) == ("inconclusive", kind)
    assert option in finding.message
    assert cr.check_rrule(one_percent_off(f), x).status == "fail"


@pytest.mark.parametrize(
    ("turns", "factor", "kinds"),
    [
        (8, 1, ["staircase"]),
        (8, 1.5, ["mismatch"]),
        (16, 1, []),
        (16, 1.01, ["mismatch"]),
    ],
)
@pytest.mark.parametrize("bracket", [lambda a: a, lambda a: 4 + 0 * a])
def test_a_bisection_is_judged_by_its_trend(bracket, turns, factor, kinds):
    f = _rule(
        lambda a: cube_root(a, bracket(a), turns),
        lambda a, dy: (factor * dy * a ** (-2 / 3) / 3,),
    )
    assert [x.kind for x in cr.check_rrule(f, np.float32(5)).findings] == kinds


@pytest.mark.slow
def test_a_tolerance_that_is_an_argument():
    b = np.linspace(1, 2, 20, dtype="f4")
    assert [x.kind for x in cr.check_rrule(loose_solve, b, 1e-2).findings] == ["solver"]


def test_symmetry_excuses_nothing_at_another_matrix():
    assert cr.check_rrule(of_one_triangle, np.tril(SYMMETRIC)).status == "fail"


@pytest.mark.parametrize("structure", [cr.Symmetric(), (cr.Symmetric(), None)])
def test_a_declared_structure_settles_it(structure):
    def f(a, b):
        return of_one_triangle(a) * b

    report = cr.check_rrule(f, SYMMETRIC, np.float32([1, 2]), structure=structure)
    assert report.ok
    assert "structure=" in report.notes[0]


def test_a_declared_structure_hides_no_fault_within_it():
    def pullback(p, dy):
        return ({"a": dy * jnp.tril(jnp.ones_like(p["a"])), "b": 2 * dy},)

    f = _rule(lambda p: p["a"].sum() + p["b"], pullback)
    point, structure = {"a": SYMMETRIC, "b": 1.0}, cr.Tangent(a=cr.Triangular())
    report = cr.check_rrule(f, point, structure=structure)
    assert [finding.path for finding in report.findings] == ["args[0]['b']"]


def test_a_structure_that_fits_no_leaf_is_refused():
    with pytest.raises(cr.RuleError, match="Symmetric expects square matrices"):
        cr.check_rrule(jnp.sin, jnp.ones(3), structure=cr.Symmetric())
