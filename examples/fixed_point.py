"""A fixed-point solver with an implicit rule, for functions that capture parameters."""

import jax
import jax.numpy as jnp

import chainrax as cr


@cr.custom_rule
def fixed_point(f, start):
    """Iterate to an `x` with `x = f(x)`. JAX cannot differentiate the while loop."""

    def is_moving(state):
        count, previous, x = state
        return (count < 200) & (x != previous).any()

    def step(state):
        count, _, x = state
        return count + 1, x, f(x)

    return jax.lax.while_loop(is_moving, step, (0, start, f(start)))[2]


@fixed_point.def_rrule
def fixed_point_rrule(f, start):
    x = fixed_point(f, start)
    _, pull = cr.rrule_via_ad(lambda f, x: f(x), f, x)

    def pullback(dx):
        # By the implicit function theorem, u = dx + (df/dx)' u: another fixed point.
        u = fixed_point.primal(lambda u: dx + pull(u)[1], dx)
        return pull(u)[0], cr.ZeroTangent()

    return x, pullback


def equilibrium(weight, signal):
    """The state at which a recurrent layer comes to rest."""
    start = jnp.zeros_like(signal)
    layer = cr.closure(lambda h: jnp.tanh(weight @ h + signal), start)
    return fixed_point(layer, start)


def unrolled(weight, signal):
    """The same for autodiff, which stores every step."""
    return jax.lax.fori_loop(0, 60, lambda _, h: jnp.tanh(weight @ h + signal), signal)


def loss(solve, weight, signals):
    def step(state, signal):
        return solve(weight, signal + state), None

    return jax.lax.scan(step, jnp.zeros(3), signals)[0].sum()


if __name__ == "__main__":
    weight = 0.2 * jax.random.normal(jax.random.key(0), (3, 3))
    signals = jax.random.normal(jax.random.key(1), (5, 3))
    print(cr.check_rrule(equilibrium, weight, signals[0]))
    layer = cr.closure(lambda h: jnp.tanh(weight @ h + 1), signals[0])
    print(cr.check_rrule(fixed_point, layer, signals[0]))

    gradient = jax.jit(jax.grad(loss, argnums=1), static_argnums=0)
    implicit, direct = (gradient(f, weight, signals) for f in (equilibrium, unrolled))
    print("Agrees with unrolling:", bool(jnp.allclose(implicit, direct, atol=1e-5)))
