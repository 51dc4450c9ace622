"""What a rule costs, compiled and traced, beside the same rule as a bare custom_vjp."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

import chainrax as cr
from benchmarks import harness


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
