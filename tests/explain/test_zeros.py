"""`explain` gives a zero gradient only a cause that it has seen."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import chainrax as cr


def messages(f, *args):
    return [finding.message for finding in cr.explain(f, *args).findings]


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: jnp.maximum(-x, 0), "dead relu"),
        (lambda x: jnp.maximum(x, 5), "passes on zeros"),
        (lambda x: jnp.maximum(-x, 5), "passes on zeros"),
        (lambda x: jnp.floor(x), "at floor"),
        (lambda x: x @ jnp.zeros(2), "factors is all zeros"),
        (lambda x: x - x, "is all zeros for args[0]."),
        (lambda x: 2 * lax.stop_gradient(x), "cut on purpose"),
        (lambda x: 0 * jax.nn.log_softmax(x), "at mul"),
    ],
)
def test_there_is_one_cause(f, cause):
    (message,) = messages(f, jnp.array([1.0, 2.0]))
    assert cause in message


def test_a_cut_that_the_gradient_would_go_around_is_not_blamed():
    x = jnp.array([1.0, 2.0])
    (message,) = messages(lambda x: 2 * lax.stop_gradient(jax.nn.log_softmax(x)), x)
    assert "cut on purpose" in message
    assert "softmax" not in message
    assert "The same happens" not in message


def test_an_unused_leaf_is_not_put_down_to_a_stop_gradient_elsewhere():
    x = jnp.array([1.0, 2.0])
    assert messages(lambda w, unused: jax.nn.log_softmax(w)[0], x, x) == [
        "The gradient is all zeros for args[1]: nothing uses it."
    ]


def test_a_dead_relu_beside_a_residual_path_is_found_in_its_turn():
    def f(x, biases):
        return lax.scan(lambda h, b: (h + jax.nn.relu(h + b), None), x, biases)[0]

    (message,) = messages(jax.jit(f), jnp.ones(2), jnp.array([0.0, -9, 0]))
    assert "dead relu" in message
    assert "in turn 1 " in message
