"""Implicit rules around iterations and rejection samplers: no alarm, and no miss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import chainrax as cr
from tests.check.gradient_cases import _rule
from tests.check.hard_cases import iterate

pytestmark = pytest.mark.usefixtures("standard_promotion")


def bisected_inverse(slip):
    """A nudge to the 0.01 changes no stair, just as one to the tolerance does not."""

    def forward(x):
        return jnp.tanh(x) + 0.01 * x

    def inverse(y):
        def halve(state):
            x, width = state
            return x - jnp.sign(forward(x) - y) * width, width / 2

        def is_far(state):
            return jnp.abs(forward(state[0]) - y) > 1e-5

        return lax.while_loop(is_far, halve, (jnp.zeros(()), jnp.array(2.0)))[0]

    f = _rule(inverse, lambda y, dx: (slip * dx / jax.grad(forward)(inverse(y)),))
    return f, np.float32(0.05)


def barrier(slip):
    """The last output is zero but for the solver's tolerance."""

    def project(x):
        def tighten(state):
            gap = state[1] / 8
            root = jnp.sqrt(x * x + 4 * gap)
            return jnp.where(x > 0, (x + root) / 2, 2 * gap / (root - x)), gap

        return lax.while_loop(lambda state: state[1] > 1e-10, tighten, (x, 1.0))[0]

    f = _rule(project, lambda x, dy: (slip * jnp.where(x > 0, dy, 0),))
    return f, np.float32([0.6, 0.4, -0.8])


def fixed_point(loop):
    """The solution of z = cos(a z), from a first guess that gets no gradient."""

    def build(slip):
        def solve(a, guess):
            return loop(lambda z: jnp.cos(a * z), guess)

        def pullback(a, guess, dz):
            z = solve(a, guess)
            return -slip * dz * z * jnp.sin(a * z) / (1 + a * jnp.sin(a * z)), 0 * guess

        return _rule(solve, pullback), np.float32([0.9, 0.7]), np.float32([1, 0.5])

    return build


def few_turns(step, z):
    return lax.fori_loop(0, 8, lambda _, z: step(z), z)


@pytest.mark.parametrize(
    "build",
    [
        bisected_inverse,
        barrier,
        fixed_point(lambda step, z: iterate(step, z, 1e-3)),
        fixed_point(few_turns),
    ],
    ids=["small constant", "residue", "first guess", "few turns"],
)
def test_a_right_rule_does_not_fail_and_a_slip_does(build):
    right, wrong = (cr.check_rrule(*build(slip)) for slip in (1, 1.02))
    assert {x.kind for x in right.findings} <= {"solver", "staircase"}, right
    assert (wrong.status, wrong.findings[0].path) == ("fail", "args[0]"), wrong


def test_a_simulation_is_not_taken_for_a_solver():
    def simulate(x):
        return few_turns(lambda x: x + 0.1 * jnp.sin(x), x)

    f = _rule(simulate, lambda x, dy: (0 * dy,))
    assert cr.check_rrule(f, np.float32(1)).status == "fail"


def truncated_exponential(factor):
    def cdf(x, rate):
        return jnp.expm1(-rate * x) / jnp.expm1(-rate)

    @jax.custom_jvp
    def draw(rate):
        def propose(state):
            x, key = state
            key, new = jax.random.split(key)
            return jnp.where(x > 1, jax.random.exponential(new, x.shape) / rate, x), key

        start = jnp.full(8, 2.0), jax.random.key(0)
        return lax.while_loop(lambda state: (state[0] > 1).any(), propose, start)[0]

    @draw.defjvp
    def at_fixed_quantiles(primals, tangents):
        x, rate = draw(*primals), primals[0]
        by_x, by_rate = jax.vmap(jax.grad(cdf, (0, 1)), (0, None))(x, rate)
        return x, -factor * by_rate / by_x * tangents[0]

    return draw


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "factor", "kind"),
    [(cr.check_rrule, 1, "sampler"), (cr.check_frule, 1.25, "mismatch")],
)
def test_a_rejection_sampler_is_judged_by_its_mean(check, factor, kind):
    (finding,) = check(truncated_exponential(factor), 1.5).findings
    assert finding.kind == kind
    assert "keys" in finding.message


def test_a_draw_that_never_jumps_is_judged_by_its_own_key():
    def draw(scale):
        return jax.nn.relu(scale * jax.random.normal(jax.random.key(0), (4,)) + 0.3)

    f = _rule(draw, lambda x, dy: (1.02 * jax.vjp(draw, x)[1](dy)[0],))
    (finding,) = cr.check_rrule(f, 1.5).findings
    assert (finding.status, finding.error) == ("fail", pytest.approx(0.02, 1e-3))
