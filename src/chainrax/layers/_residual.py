"""A skip connection."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chainrax._support.messages import describe
from chainrax.layers._base.dtypes import match_inputs
from chainrax.layers._base.entries import (
    ForeignModule,
    Static,
    as_given,
    as_layer,
)
from chainrax.layers._base.inner_call import call_inner
from chainrax.layers._base.keywords import check_keywords
from chainrax.layers._base.layer import Layer
from chainrax.layers._base.layer_path import inside, locate
from chainrax.layers._base.ties import refuse_ties


class Residual(Layer):
    """A skip connection: `x + layer(x)`. It passes keywords on, as a Chain does.

    Attributes:
        layer: Anything that a Chain takes as an entry. It must keep its input's shape.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Dense, Residual
        >>> Residual(Dense(2 * jnp.eye(2)))(jnp.array([1.0, 2.0]))
        Array([3., 6.], dtype=float32)
    """

    layer: Any

    def __post_init__(self) -> None:
        # JAX comes here too, with placeholders for the leaves. Every foreign module is
        # wrapped, so that those are never taken for a module's settings.
        if callable(self.layer) and not isinstance(self.layer, Layer | Static):
            refuse_ties({"layer": self.layer}, "Residual")
            layer = as_layer(self.layer, "Residual: layer")
            is_wrapped = isinstance(layer, Layer | Static)
            object.__setattr__(
                self, "layer", layer if is_wrapped else ForeignModule(layer)
            )

    def __call__(
        self, x: ArrayLike, *, key: jax.Array | None = None, **options: object
    ) -> jax.Array:
        if not callable(self.layer):
            raise TypeError(
                f"{locate(self)}: layer must be a layer or a function, but is "
                f"{describe(self.layer)}. Put several in a Chain."
            )
        check_keywords(self, options)
        skipped = match_inputs(self, "Residual", jnp.asarray(x))
        with inside("Residual", "layer"):
            y = call_inner(self.layer, skipped, key, options)
        if getattr(y, "shape", None) != skipped.shape:
            raise ValueError(
                f"{locate(self)}: the layer must keep its input's shape {skipped.shape}"
                f", but returned {describe(y)}. End it with a Dense of that width, or "
                'give its Conv padding="same".'
            )
        return skipped + y

    def _inner_layers(self) -> tuple[Any]:
        return (self.layer,)

    def _repr_arguments(self) -> list[tuple[str | None, Any]]:
        return [(None, as_given(self.layer))]
