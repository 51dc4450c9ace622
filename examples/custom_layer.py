"""A layer of one's own, mapped over a batch and trained with weight decay."""

import jax
import jax.numpy as jnp
import optax

from chainrax import regularizers
from chainrax.layers import Chain, Layer, constant


class Signed(Layer):
    """A dense layer for single vectors, with positive and negative parts."""

    weight_plus: jax.Array
    weight_minus: jax.Array
    bias_plus: jax.Array
    bias_minus: jax.Array
    rectify: bool = constant(True)

    @classmethod
    def init(cls, n_in, n_out, *, key, rectify=True):
        weights = jnp.abs(jax.random.normal(key, (2, n_in, n_out))) / n_in**0.5
        return cls(*weights, jnp.zeros(n_out), jnp.zeros(n_out), rectify)

    def __call__(self, x):
        y = x @ (self.weight_plus - self.weight_minus)
        y += self.bias_plus - self.bias_minus
        return jax.nn.relu(y) if self.rectify else y


def make_model(key):
    keys = jax.random.split(key, 3)
    return Chain(
        Signed.init(784, 600, key=keys[0]),
        Signed.init(600, 200, key=keys[1]),
        Signed.init(200, 10, key=keys[2], rectify=False),
    )


def loss(model, x, labels):
    logits = jax.vmap(model)(x)
    fit = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return fit + 1e-4 * regularizers.l2(model, biases=True)


def main():
    model = make_model(jax.random.key(0))
    print(model)
    x = jax.random.normal(jax.random.key(1), (1000, 784))
    labels = x[:, :10].argmax(axis=1)
    optimizer = optax.adam(1e-3)

    @jax.jit
    def step(model, state):
        value, gradient = jax.value_and_grad(loss)(model, x, labels)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, updates), state, value

    state = optimizer.init(model)
    for number in range(31):
        model, state, value = step(model, state)
        if number % 10 == 0:
            print(f"step {number}: loss {value:.3f}")


if __name__ == "__main__":
    main()
