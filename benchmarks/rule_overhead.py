"""What a rule costs, compiled and traced, beside a bare custom_vjp or autodiff."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

import chainrax as cr
from benchmarks import harness

TURNS = 1000


def three_ways(
    primal: Callable[..., Any], forward: Any, backward: Any
) -> dict[str, Any]:
    """One rule as a custom_vjp and as two kinds of custom_rule."""
    bare = jax.custom_vjp(primal)
    bare.defvjp(forward, backward)

    def rrule(*args: Any) -> Any:
        y, residuals = forward(*args)
        return y, lambda dy: backward(residuals, dy)

    ways: dict[str, Any] = {"custom_vjp": bare}
    for name, derived in [("custom_rule", False), ("custom_rule, both modes", True)]:
        ways[name] = cr.custom_rule(primal, forward=derived)
        ways[name].def_rrule(rrule)
    return ways


def dense(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ w)


def dense_forward(w: jax.Array, x: jax.Array) -> Any:
    y = dense(w, x)
    return y, (w, x, y)


def dense_backward(residuals: Any, dy: jax.Array) -> Any:
    w, x, y = residuals
    dz = dy * (1 - y**2)
    return x.T @ dz, dz @ w.T


def squares(leaves: list[jax.Array]) -> Any:
    return sum(jnp.sum(leaf**2) for leaf in leaves)


def network_gradient(layer: Any) -> Any:
    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in weights:
            x = layer(w, x)
        return x.sum()

    return jax.grad(loss)


def recurrence(w: jax.Array, xs: jax.Array) -> jax.Array:
    def turn(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = jnp.tanh(w * h + x)
        return h, h

    return jax.lax.scan(turn, jnp.zeros_like(w), xs)[1]


def recurrence_rrule(w: jax.Array, xs: jax.Array) -> Any:
    """It keeps nothing but its value, from which each turn's slope follows."""
    hs = recurrence(w, xs)

    def pullback(dhs: jax.Array) -> Any:
        def turn(carry: Any, row: Any) -> Any:
            (later, dw), (h, dh) = carry, row
            dz = (dh + w * later) * (1 - h**2)
            return (dz, dw + later * h), dz

        zeros = jnp.zeros_like(w)
        (_, dw), dxs = jax.lax.scan(turn, (zeros, zeros), (hs, dhs), reverse=True)
        return dw, dxs

    return hs, pullback


def last_state(w: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, TURNS, lambda _, h: jnp.tanh(w * h + x), x)


def forward_modes(primal: Any, rrule: Any, *args: jax.Array) -> dict[str, Any]:
    """A compiled jvp: by autodiff, derived from a pullback, and by an frule."""
    by_vjp, by_hand, given = (cr.custom_rule(primal, forward=True) for _ in range(3))
    for rule in (by_vjp, given):
        rule.def_rrule(lambda *args: jax.vjp(primal, *args))
    given.def_frule(lambda primals, tangents: jax.jvp(primal, primals, tangents))
    ways = {"autodiff": primal, "an frule": given, "pullback from jax.vjp": by_vjp}
    if rrule:
        by_hand.def_rrule(rrule)
        ways["pullback by hand"] = by_hand
    found = {
        name: harness.compiled(lambda p, t, f=f: jax.jvp(f, p, t), args, args)
        for name, f in ways.items()
    }
    for name, contender in found.items():
        harness.confirm(name, contender.run(), found["autodiff"].run())
    return found


def tracing(function: Any, *args: Any) -> harness.Contender:
    # A new function each time, or JAX would reuse the trace.
    return harness.Contender(lambda: jax.make_jaxpr(lambda *a: function(*a))(*args))


def main() -> None:
    options = harness.parse(__doc__)
    layers = three_ways(dense, dense_forward, dense_backward)
    penalties = three_ways(
        squares,
        lambda xs: (squares(xs), xs),
        lambda xs, dy: ([2 * dy * x for x in xs],),
    )
    keys = jax.random.split(jax.random.key(0), 9)
    args = (
        [jax.random.normal(k, (256, 256)) / 16 for k in keys[1:]],
        jax.random.normal(keys[0], (512, 256)),
    )
    running = {
        n: harness.compiled(network_gradient(f), *args) for n, f in layers.items()
    }
    for name, contender in running.items():
        harness.confirm(name, contender.run(), running["custom_vjp"].run())
    cases = {
        "compiled gradient, 8 layers": running,
        "tracing, 8 layers": {
            n: tracing(network_gradient(f), *args) for n, f in layers.items()
        },
    }
    for count in (100, 1000):
        leaves = [jnp.ones(3)] * count
        cases[f"tracing, {count} leaves"] = {
            n: tracing(jax.grad(f), leaves) for n, f in penalties.items()
        }
    w, xs = jnp.full(250, 0.5), jax.random.normal(keys[0], (TURNS, 250))
    cases["jvp of a scan, all states"] = forward_modes(
        recurrence, recurrence_rrule, w, xs
    )
    cases["jvp of a scan, last state"] = forward_modes(last_state, None, w, xs[0])
    rows = [
        row
        for case, found in cases.items()
        if options.k in case
        for row in harness.measure(
            case, found, options.repeats * (1 if "leaves" in case else 8)
        )
    ]
    harness.report("rule_overhead", options, rows)


if __name__ == "__main__":
    main()
