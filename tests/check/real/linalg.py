"""Linear algebra: general, symmetric and singular matrices, and eigenvectors."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import scipy.linalg
from jax.numpy import linalg

from tests.check.real.case import Draws, at, conditional, right, wrong

draw = Draws(3)
RANK_TWO = at([[1, 2, 3], [2, 4, 6], [1, 0, 1]])


def hermitian_directions(fn):
    return lambda a, *rest: fn((a + a.conj().T) / 2, *rest)


def without_phases(fn):
    return lambda a: abs(fn(a)) ** 2


def matrix_root(a):
    values, vectors = linalg.eigh(a)
    return vectors * jnp.sqrt(values) @ vectors.T


def function(truth, title, *args, **options):
    """The function of `jax.numpy.linalg` that the title starts with."""
    name = title.split()[0]
    reference = getattr(np.linalg, name)
    return truth(title, getattr(linalg, name), *args, reference=reference, **options)


def symmetric(title, fn, *args, **options):
    return conditional(title, fn, *args, view=hermitian_directions, **options)


CASES = [
    function(right, "solve", draw.invertible(4), draw.normal(4)),
    function(right, "solve in float64", draw.invertible(4), draw.normal(4), x64=True),
    function(right, "solve of complex numbers", draw.complex(2, 2), draw.complex(2)),
    function(right, "inv at the identity", np.eye(3)),
    function(right, "det", draw.normal(4, 4)),
    function(right, "det of a singular 3 x 3", RANK_TWO),
    function(wrong, "det of a singular 4 x 4", scipy.linalg.block_diag(RANK_TWO, 2)),
    function(wrong, "det with a column of zeros", np.diag(at(0, 1, 2, 3))),
    function(right, "pinv", draw.normal(4, 2)),
    function(right, "pinv at the identity", np.eye(3)),
    function(right, "qr", draw.normal(4, 3)),
    function(right, "svdvals", draw.normal(3, 4)),
    function(right, "cond", draw.invertible(3)),
    right("slogdet", lambda a: linalg.slogdet(a)[1], draw.invertible(3)),
    right(
        "lstsq", lambda a, b: linalg.lstsq(a, b)[0], draw.normal(5, 2), draw.normal(5)
    ),
    wrong(
        "lstsq at the identity",
        lambda a, b: linalg.lstsq(a, b)[0],
        np.eye(3),
        draw.normal(3),
        reference=np.linalg.solve,
    ),
    right("svd", lambda a: linalg.svd(a, full_matrices=False), draw.normal(4, 3)),
    right("nuclear norm at the identity", lambda a: linalg.norm(a, "nuc"), np.eye(3)),
    wrong(
        "polar factor at the identity",
        lambda a: jsl.polar(a, method="svd")[0],
        np.eye(3),
        reference=lambda a: scipy.linalg.polar(a)[0],
    ),
    right("lu", jsl.lu, draw.invertible(3), reference=scipy.linalg.lu),
    right("expm", jsl.expm, draw.normal(3, 3), reference=scipy.linalg.expm),
    right("expm at 0", jsl.expm, np.zeros((2, 2)), reference=scipy.linalg.expm),
    right(
        "solve_triangular, which reads one triangle",
        jsl.solve_triangular,
        draw.invertible(3),
        draw.normal(3),
        reference=scipy.linalg.solve_triangular,
    ),
    right("cholesky, which symmetrises", linalg.cholesky, draw.positive_definite(3)),
    right("eigh, which symmetrises", linalg.eigh, draw.positive_definite(3)),
    right("a root through eigh", matrix_root, draw.positive_definite(3)),
    wrong(
        "a root through eigh at the identity",
        matrix_root,
        np.eye(3),
        reference=lambda a: scipy.linalg.sqrtm((a + a.T) / 2),
    ),
    right(
        "eigvals",
        lambda a: abs(linalg.eigvals(a)).max(),
        draw.uniform(0.1, 1, 3, 3),
        reference=lambda a: abs(np.linalg.eigvals(a)).max(),
    ),
    symmetric(
        "solve with assume_a='pos'",
        lambda a, b: jsl.solve(a, b, assume_a="pos"),
        draw.positive_definite(4),
        draw.normal(4),
        reference=np.linalg.solve,
    ),
    symmetric(
        "cholesky of one triangle",
        lambda a: jsl.cholesky(a, lower=True),
        draw.positive_definite(3),
        reference=np.linalg.cholesky,
    ),
    symmetric(
        "cho_solve",
        lambda a, b: jsl.cho_solve(jsl.cho_factor(a), b),
        draw.positive_definite(3),
        draw.normal(3),
        reference=np.linalg.solve,
    ),
    symmetric(
        "eigenvalues of one triangle",
        lambda a: linalg.eigh(a, symmetrize_input=False)[0],
        draw.positive_definite(3),
        reference=np.linalg.eigvalsh,
    ),
    symmetric(
        "eigenvalues of one Hermitian triangle",
        lambda a: jax.lax.linalg.eigh(a, symmetrize_input=False)[1],
        draw.hermitian(3),
        reference=np.linalg.eigvalsh,
    ),
    symmetric(
        "the density of a normal vector",
        lambda cov, x: jax.scipy.stats.multivariate_normal.logpdf(x, 0 * x, cov),
        draw.positive_definite(3),
        draw.normal(3),
    ),
    conditional(
        "complex eigenvectors",
        lambda a: linalg.eigh(a)[1],
        draw.hermitian(3),
        view=without_phases,
    ),
    conditional(
        "complex singular vectors",
        lambda a: linalg.svd(a, full_matrices=False)[0],
        draw.complex(3, 2),
        view=without_phases,
    ),
    right(
        "the moduli of complex eigenvectors",
        without_phases(lambda a: linalg.eigh(a)[1]),
        draw.hermitian(3),
    ),
]
