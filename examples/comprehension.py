"""A model written as a comprehension, and what to look at when its gradient fails."""

import jax
import jax.numpy as jnp

import chainrax as cr


def model(weights, scale, shift, x):
    maxima = jax.vmap(lambda column: jnp.max(weights * column), in_axes=1)(x)
    return scale * (maxima - maxima.mean()) / maxima.std() + shift


def loss(weights, scale, shift, x, targets):
    return jnp.mean((model(weights, scale, shift, x) - targets) ** 2)


def main():
    # vmap stands for `[max(weights * column) for column in x.T]`. That works too, but
    # traces a thousand copies of its body.
    x = jax.random.uniform(jax.random.key(0), (12, 1000))
    targets = x[0]
    try:
        cr.gradient(loss, jnp.ones(12, int), 1.0, 0.0, x, targets, argnums=0)
    except cr.RuleError as error:
        print(f"Integer weights are refused:\n  {error}\n")

    print(cr.explain(lambda *p: loss(*p, x, targets), jnp.ones(12), 1.0, 0.0))
    print("\nWith equal columns, the maxima have no spread to divide by:")
    report = cr.explain(
        lambda w: loss(w, 1.0, 0.0, jnp.ones_like(x), targets), jnp.ones(12)
    )
    print(f"  {report.findings[0].message}")


if __name__ == "__main__":
    main()
