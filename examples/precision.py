"""Finding a change of precision and a dead relu, then sharing and freezing a trunk."""

import jax
import jax.numpy as jnp
import optax

import chainrax as cr
from chainrax.layers import Chain, Conv, Dense, flatten, freeze, frozen_mask


def squared_error(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def train(loss, model, optimizer):
    @jax.jit
    def step(model, state):
        updates, state = optimizer.update(jax.grad(loss)(model), state, model)
        return optax.apply_updates(model, updates), state

    state, before = optimizer.init(model), loss(model)
    for _ in range(100):
        model, state = step(model, state)
    print(f"  loss {before:.3f} -> {loss(model):.3f}")
    return model


def main():
    jax.config.update("jax_enable_x64", True)
    keys = jax.random.split(jax.random.key(0), 4)
    trunk = Chain(Conv.init((3,), 1, 4, jnp.tanh, key=keys[0]), flatten)
    heads = [Dense.init(24, 1, key=key) for key in keys[1:3]]
    x = jax.random.normal(keys[3], (64, 8, 1), jnp.float64)
    y = x[:, 0]

    print("A strict Chain refuses float64 data:")
    try:
        Chain(trunk, heads[0], strict=True)(x)
    except TypeError as error:
        print(f"  {error}")

    print("explain finds float64 targets, and a last relu that is dead:")
    x = x.astype(jnp.float32)
    dead = heads[0].replace(bias=heads[0].bias - 20, activation=jax.nn.relu)
    report = cr.explain(lambda m: squared_error(m, x, y), Chain(trunk, dead))
    for finding in report.findings:
        print(f"  {finding.message}")

    # The trunk stands once in the tree, so both losses update the same arrays.
    def both_losses(model):
        first, second = (Chain(model["trunk"], head) for head in model["heads"])
        return squared_error(first, x, x[:, 0]) + squared_error(second, x, x[:, 1])

    print("One trunk, two heads:")
    model = train(both_losses, {"trunk": trunk, "heads": heads}, optax.adam(1e-2))

    print("A new head on the frozen trunk, with weight decay:")
    tuned = Chain(freeze(model["trunk"]), heads[0])
    optimizer = optax.chain(
        optax.adamw(1e-2), optax.transforms.freeze(frozen_mask(tuned))
    )
    tuned = train(lambda m: squared_error(m, x, x[:, 2]), tuned, optimizer)
    moved = jnp.abs(tuned[0][0].weight - model["trunk"][0].weight).max()
    print(f"  the trunk moved by {moved}")


if __name__ == "__main__":
    main()
