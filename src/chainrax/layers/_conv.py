"""The convolution layer."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from chainrax._support.validation import positive_int, sizes_per_axis
from chainrax.layers._base.dtypes import convert
from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._base.layer_path import locate
from chainrax.layers._base.weight_and_bias import (
    Activation,
    activate,
    checked_weight,
    glorot_uniform,
    identity,
    init_parameters,
)
from chainrax.layers._windows.convolve import convolve, slices_can_win, vendor_convolve
from chainrax.layers._windows.geometry import (
    Padding,
    Sizes,
    as_batch,
    make_window,
    one_spelling,
    window_options,
)


class Conv(Layer):
    """A convolution in 1-D to 3-D, unflipped: `activation(x * weight + bias)`.

    It maps `(..., *spatial, n_in)` to `(..., *out, n_out)`, so it takes one example or
    any batch. The input is converted to the weight's dtype.

    Attributes:
        weight: Of shape `(*kernel, n_in // groups, n_out)`.
        bias: Of shape `(n_out,)`, or None.
        activation: Applied to the result; the identity by default.
        stride: One integer, or one for each axis.
        padding: "valid" (none), "same", one integer, or for each axis an integer or a
            `(before, after)` pair.
        dilation: The distance between taps.
        groups: Into how many separate parts the channels are divided.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from chainrax.layers import Conv
        >>> layer = Conv.init((3, 3), 1, 8, stride=2, key=jax.random.key(0))
        >>> layer(jnp.ones((5, 9, 9, 1))).shape
        (5, 4, 4, 8)
    """

    weight: jax.Array
    bias: jax.Array | None = None
    activation: Activation = constant(identity)
    _: KW_ONLY
    stride: Sizes = constant(1)
    padding: Padding = constant("valid")
    dilation: Sizes = constant(1)
    groups: int = constant(1)

    @classmethod
    def init(
        cls,
        kernel_shape: Sequence[int],
        n_in: int,
        n_out: int,
        activation: Activation = identity,
        *,
        key: jax.Array,
        stride: Sizes = 1,
        padding: Padding = "valid",
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        weight_init: Initializer = glorot_uniform,
        bias_init: Initializer = jax.nn.initializers.zeros,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Make a layer with fresh parameters.

        `kernel_shape` has one size for each spatial axis. The other arguments are the
        attributes of `Conv`, and those of `Dense.init`.
        """
        where = "Conv.init"
        rank = len(kernel_shape) if isinstance(kernel_shape, tuple | list) else 0
        if rank not in (1, 2, 3):
            raise ValueError(
                f"{where}: kernel_shape must hold 1 to 3 sizes, one for each spatial "
                f"axis, such as (3, 3), but is {kernel_shape!r}."
            )
        kernel = sizes_per_axis(where, "kernel_shape", kernel_shape, rank)
        n_in = positive_int(where, "n_in", n_in)
        n_out = positive_int(where, "n_out", n_out)
        window_options(where, kernel, kernel, stride, dilation, padding)
        _check_groups(where, groups, n_in, n_out)
        weight, bias = init_parameters(
            where,
            (*kernel, n_in // groups, n_out),
            activation,
            key=key,
            use_bias=use_bias,
            weight_init=weight_init,
            bias_init=bias_init,
            dtype=dtype,
        )
        return cls(
            weight,
            bias,
            activation,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
        )

    def _settings(self) -> dict[str, object]:
        sizes = {"stride": self.stride, "dilation": self.dilation}
        return super()._settings() | one_spelling(self.padding, **sizes)

    def _inner_layers(self) -> tuple[Activation]:
        return (self.activation,)

    def __call__(
        self, x: ArrayLike, *, key: jax.Array | None = None, **options: object
    ) -> jax.Array:
        """Apply the layer. A key and other keywords are for the activation."""
        where, weight = locate(self), checked_weight(self)
        rank = weight.ndim - 2
        if rank not in (1, 2, 3):
            raise ValueError(
                f"{where}: weight must have shape (*kernel, n_in, n_out) with 1 to 3 "
                f"kernel axes, but has shape {weight.shape}."
            )
        _check_groups(where, self.groups, weight.shape[-1])
        x, batch = as_batch(convert(self, x, weight.dtype), rank, where)
        if x.shape[-1] != weight.shape[-2] * self.groups:
            raise ValueError(
                f"{where} expects {weight.shape[-2] * self.groups} input channels, but "
                f"got {x.shape[-1]} (input shape {(*batch, *x.shape[1:])}). Channels "
                "go on the last axis: change n_in, or transpose the input."
            )
        window = make_window(
            where,
            x.shape[1:-1],
            weight.shape[:rank],
            self.stride,
            self.dilation,
            self.padding,
        )
        if self.groups == 1 and slices_can_win(x, weight, window):
            y = convolve(x, weight, window=window)
        else:
            y = vendor_convolve(x, weight, window, self.groups)
        return activate(self, y.reshape(*batch, *y.shape[1:]), key, options)


def _check_groups(where: str, groups: int, *channels: int) -> None:
    if any(count % positive_int(where, "groups", groups) for count in channels):
        raise ValueError(
            f"{where}: groups={groups} must divide the numbers of channels, {channels}."
        )
