"""A call of real code, what is true of its gradient, and the verdicts that fit."""

import dataclasses
import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


class Truth(enum.Enum):
    """How the gradient relates to the function. `test_truths.py` shows each."""

    RIGHT = "it is the derivative"
    WRONG = "the function has a derivative, and this is not it"
    CONDITIONAL = "it is the derivative under an assumption, such as an exact solve"
    KINK = "there is no derivative, and it lies between the one-sided slopes"
    SURROGATE = "it is not the derivative of this draw, on purpose"


ACCEPTED = {
    Truth.RIGHT: {"pass"},
    Truth.WRONG: {"fail"},
    Truth.CONDITIONAL: {"pass", "inconclusive"},
    Truth.KINK: {"pass", "inconclusive"},
    Truth.SURROGATE: {"fail", "inconclusive"},
}


@dataclasses.dataclass(frozen=True)
class Later:
    """An argument that takes too long to build on import, such as a model."""

    build: Callable


@dataclasses.dataclass(frozen=True)
class Case:
    """One function at one point.

    Attributes:
        args: Float arrays are the variables. Python floats are settings.
        reference: The same function on float64 NumPy arrays, solved exactly. Without
            one, `fn` itself is evaluated in float64.
        view: Wraps both functions, to keep to the directions or the outputs on which
            a conditional gradient is right.
        x64: Whether the case runs in 64-bit mode.
    """

    truth: Truth
    name: str
    fn: Callable
    args: tuple
    reference: Callable | None = None
    view: Callable = lambda fn: fn
    x64: bool = False

    def make_args(self):
        """The arguments as JAX arrays. Call it under `jax.enable_x64(self.x64)`."""
        args = tuple(x.build() if isinstance(x, Later) else x for x in self.args)
        return jax.tree.map(
            lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, args
        )


def _maker(truth):
    return lambda name, fn, *args, **options: Case(truth, name, fn, args, **options)


right, wrong, conditional, kink, surrogate = map(_maker, Truth)


def at(*values):
    """A vector of these numbers, or the one number or nested list that is given."""
    return np.array(values[0] if len(values) == 1 else values, float)


class Draws:
    """Seeded inputs."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape):
        return np.array(self.rng.standard_normal(shape))

    def uniform(self, low, high, *shape):
        return np.array(self.rng.uniform(low, high, shape))

    def complex(self, *shape):
        return self.normal(*shape) + 1j * self.normal(*shape)

    def invertible(self, n):
        return self.normal(n, n) + 3 * np.eye(n)

    def positive_definite(self, n):
        m = self.normal(n, n)
        return (m @ m.T + (m @ m.T).T) / 2 + n * np.eye(n)

    def hermitian(self, n):
        m = self.complex(n, n)
        return m + m.conj().T


def is_float_array(x):
    is_array = isinstance(x, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(x.dtype, jnp.inexact)


def on_arrays(fn, args, is_variable=is_float_array):
    """`fn` from the variables among its leaves to those of its value, and the point."""
    leaves, tree = jax.tree.flatten(args)

    def flat(*variables):
        given = iter(variables)
        filled = [next(given) if is_variable(x) else x for x in leaves]
        value = fn(*jax.tree.unflatten(tree, filled))
        return tuple(filter(is_variable, jax.tree.leaves(value)))

    return flat, list(filter(is_variable, leaves))
