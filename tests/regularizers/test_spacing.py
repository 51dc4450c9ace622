"""With a spacing, the penalties on roughness approximate integrals."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import chainrax as cr
from chainrax.regularizers import bending_energy, diffusion, total_variation

FIELD = np.random.default_rng(0).standard_normal((1, 4, 3, 2), np.float32)
# Over all of space, for exp(-r**2 / 2).
INTEGRALS = {
    total_variation: 12 * np.pi,
    diffusion: 1.5 * np.pi**1.5,
    bending_energy: 3.75 * np.pi**1.5,
}
each = pytest.mark.parametrize("penalty", INTEGRALS, ids=lambda f: f.__name__)


@each
@pytest.mark.parametrize("spacing", [(0.25, 0.25, 0.25), (0.1, 0.16, 0.25)])
def test_a_bump_costs_its_integral_on_any_grid(penalty, spacing):
    axes = np.meshgrid(*(np.arange(-4, 4.01, h) for h in spacing), indexing="ij")
    bump = np.float32(np.exp(-sum(x**2 for x in axes) / 2))[None, ..., None]
    found = jax.jit(lambda u: penalty(u, spacing=spacing))(bump)
    assert float(found) == pytest.approx(INTEGRALS[penalty], rel=0.03)


@pytest.mark.slow
@each
def test_both_rules(penalty):
    cr.test_rrule(penalty, FIELD, kwargs={"spacing": (0.5, 3)})
    cr.test_frule(penalty, FIELD, kwargs={"spacing": (0.5, 3)})


def test_any_spelling_of_a_spacing_under_any_transform():
    def both(spacing):
        return jax.value_and_grad(lambda u: diffusion(u, spacing=spacing))(FIELD)

    expected = jax.value_and_grad(lambda u: diffusion.primal(u, spacing=(2, 4)))(FIELD)
    for spacing in [2, 4], np.array([2, 4], ">f8"), jnp.array([2, 4], jnp.bfloat16):
        chex.assert_trees_all_close(both(spacing), expected, atol=1e-5)
    chex.assert_trees_all_close(jax.jit(both)((2, 4.0)), expected, atol=1e-5)
    values, _ = jax.jit(jax.vmap(both))(np.float32([[2, 4]]))
    np.testing.assert_allclose(values, [expected[0]], rtol=1e-6)


@pytest.mark.parametrize("spacing", [0, (1, -1), (1, np.nan), (1, 1, 1), "fine", None])
def test_a_bad_spacing_is_explained(spacing):
    with pytest.raises(ValueError, match=r"diffusion: spacing must be .* 2 spatial"):
        diffusion(FIELD, spacing=spacing)


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_a_bending_energy_does_not_depend_on_the_unit(unit):
    field = np.random.default_rng(0).standard_normal((1, 4, 5, 2), np.float32)
    energy = jax.value_and_grad(bending_energy)
    value, gradient = energy(field * unit, spacing=unit)
    np.testing.assert_allclose(value, energy(field)[0], rtol=1e-5)
    np.testing.assert_allclose(gradient * unit, energy(field)[1], atol=1e-4)
