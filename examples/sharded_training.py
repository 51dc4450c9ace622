"""Train a spatial transformer with the batch sharded over devices and processes.

Alone, it uses all GPUs, or else four CPU devices. For two processes, start it twice:

    python examples/sharded_training.py --coordinator localhost:9876 --process 0
    python examples/sharded_training.py --coordinator localhost:9876 --process 1
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from chainrax.layers import Chain, Dense, SpatialTransformer, flatten

OPTIMIZER = optax.adam(1e-3)


def squared_error(model, images, target):
    return jnp.mean((model(images) - target) ** 2)


@jax.jit
def step(model, state, images, target):
    loss, gradient = jax.value_and_grad(squared_error)(model, images, target)
    updates, state = OPTIMIZER.update(gradient, state)
    return optax.apply_updates(model, updates), state, loss


def blobs(centres):
    offsets = np.moveaxis(np.indices((16, 16)), 0, -1) - centres[:, None, None]
    return np.float32(np.exp(-np.sum(offsets**2, -1, keepdims=True) / 8))


def train(images):
    """Learn to move each blob to the middle, and return the last loss."""
    model = SpatialTransformer(Chain(flatten, Dense(np.zeros((256, 6), np.float32))))
    state, target = OPTIMIZER.init(model), blobs(np.full((1, 2), 7.5))
    for _ in range(30):
        model, state, loss = jax.block_until_ready(step(model, state, images, target))
    return float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", help="HOST:PORT of process 0")
    parser.add_argument("--process", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2 if options.coordinator else 4)
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )

    images = blobs(np.random.default_rng(0).uniform(6, 9, (16 * jax.device_count(), 2)))
    print(f"one device: loss {train(images):.6f}")
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    sharding = NamedSharding(mesh, jax.P("data"))
    sharded = jax.make_array_from_callback(images.shape, sharding, images.__getitem__)
    with jax.set_mesh(mesh):
        print(f"{mesh.size} devices: loss {train(sharded):.6f}")


if __name__ == "__main__":
    main()
