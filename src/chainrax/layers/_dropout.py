"""Dropout, which takes its randomness as an argument."""

import numbers
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chainrax._support.messages import describe
from chainrax.layers._base.keywords import check_key
from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._base.layer_path import locate


class Dropout(Layer):
    """Set each element to zero with probability `rate`, and scale up the others.

    The expected output is the input. Without a key it is the identity, so train with
    `model(x, key=key)` and evaluate with `model(x)`.

    Attributes:
        rate: A Python number from 0 to 1.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Dropout
        >>> x = jnp.ones(100)
        >>> set(Dropout(0.5)(x, key=jax.random.key(0)).tolist()) == {0.0, 2.0}
        True
        >>> bool((Dropout(0.5)(x) == x).all())
        True
    """

    rate: float = constant()
    _is_random: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.rate, numbers.Real) or not 0 <= float(self.rate) <= 1:
            raise ValueError(
                "Dropout: rate is the probability of dropping an element, so it must "
                f"be a Python number from 0 to 1, but is {describe(self.rate)}."
            )

    def __call__(self, x: ArrayLike, *, key: jax.Array | None = None) -> jax.Array:
        x, kept = jnp.asarray(x), 1 - float(self.rate)
        if key is None:
            return x
        check_key(locate(self), key)
        # Drawn in float32, so that a key gives one mask in 64-bit mode too.
        mask = jax.random.bernoulli(key, jnp.float32(kept), x.shape)
        return jnp.where(mask, x / (kept or 1.0), 0)
