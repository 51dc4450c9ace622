"""Convolution with a hand-written pullback that is quick on a CPU.

XLA's CPU convolution is built for many channels. With few inputs, as in a network's
first layer, shifted slices are several times as fast; with few outputs they are for the
weight's gradient. The value and each gradient choose for themselves, and other devices
always get the vendor's convolution.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from chainrax._support.jax_internals.meshes import auto_sharded, vary
from chainrax._support.leaves import total
from chainrax._support.scheduling import in_one_step
from chainrax.layers._windows.geometry import Window, batch_sharding, make_window
from chainrax.rules import Thunk, custom_rule

# Measured limits. Slices are unrolled, so the last two also bound the compile time.
_FEW_CHANNELS = 4
_MAX_TAPS = 27
_MAX_PRODUCTS = 32


def vendor_convolve(
    x: jax.Array, weight: jax.Array, window: Window, groups: int = 1
) -> jax.Array:
    """XLA's own convolution, channels last."""
    axes = "DHW"[-len(window.shape) :]
    function = functools.partial(
        lax.conv_general_dilated,
        window_strides=window.stride,
        padding=window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        feature_group_count=groups,
    )
    # JAX cannot transpose a convolution on an explicit mesh.
    return auto_sharded(function, batch_sharding(x))(x, weight)


def slices_can_win(x: jax.Array, weight: jax.Array, window: Window) -> bool:
    """Whether `convolve` differs from the vendor's convolution for these shapes."""
    shape = (*x.shape, *weight.shape)
    if not all(isinstance(n, int) and n > 0 for n in shape):
        return False
    if any(jax.typeof(x).sharding.spec[1:]) or any(jax.typeof(weight).sharding.spec):
        return False
    has_few_outputs = (
        window.size * weight.shape[-1] <= _MAX_PRODUCTS and max(window.stride) == 1
    )
    return window.size <= _MAX_TAPS and (
        x.shape[-1] <= _FEW_CHANNELS or has_few_outputs
    )


def _on_cpu(sliced: Callable[..., jax.Array], vendor: Callable[..., jax.Array]) -> Any:
    """A jitted function of two arrays and a window that picks a way for each device."""

    def pick(a: jax.Array, b: jax.Array, window: Window) -> jax.Array:
        def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
            # Sums of many terms would lose half precision's few digits.
            wide = jnp.float32 if a.dtype.itemsize < 4 else a.dtype
            return sliced(a.astype(wide), b.astype(wide), window).astype(a.dtype)

        return lax.platform_dependent(
            a, b, cpu=on_cpu, default=lambda a, b: vendor(a, b, window)
        )

    pick.__name__ = sliced.__name__.lstrip("_")
    return jax.jit(pick, static_argnums=2)


def _conv_value(x: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    if x.shape[-1] > _FEW_CHANNELS or window.size * x.shape[-1] > _MAX_PRODUCTS:
        return vendor_convolve(x, weight, window)
    # Plain products fuse with the activation and the pooling that follow, so that the
    # largest array of a network is often never stored.
    rows = weight.reshape(window.size, x.shape[-1], *(1,) * (x.ndim - 1), -1)
    return total(
        tap[..., channel : channel + 1] * rows[place, channel]
        for place, tap in enumerate(window.taps(x))
        for channel in range(x.shape[-1])
    )


def _conv_input_gradient(dy: jax.Array, weight: jax.Array, window: Window) -> jax.Array:
    n_in, n_out = weight.shape[-2:]
    if n_in > _FEW_CHANNELS:
        return _vendor_input_gradient(dy, weight, window)
    columns = dy @ weight.reshape(-1, n_out).T
    taps = [columns[..., k * n_in : (k + 1) * n_in] for k in range(window.size)]
    return total(window.spread(taps))


def _conv_weight_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    has_few_inputs = x.shape[-1] <= _FEW_CHANNELS
    way = _weight_gradient_by_inputs if has_few_inputs else _weight_gradient_by_outputs
    # XLA would make the copies for the taps early, and fresh memory is slow to touch.
    return in_one_step(functools.partial(way, window=window), x, dy)


def _weight_gradient_by_inputs(
    x: jax.Array, dy: jax.Array, window: Window
) -> jax.Array:
    # One product per example, in the layout that XLA wants: a single large product
    # would make it transpose dy.
    batch, points = len(x), math.prod(window.out)
    taps = jnp.concatenate(window.taps(jnp.moveaxis(x, -1, 1), first=2), axis=1)
    products = taps.reshape(batch, -1, points) @ dy.reshape(batch, points, -1)
    return products.sum(axis=0).reshape(*window.shape, x.shape[-1], -1)


def _weight_gradient_by_outputs(
    x: jax.Array, dy: jax.Array, window: Window
) -> jax.Array:
    """With few output channels, it is `dy` that is worth one copy for each tap."""
    batch, n_in, n_out = len(x), x.shape[-1], dy.shape[-1]
    shifted = window.spread([jnp.moveaxis(dy, -1, 1)] * window.size, first=2)
    rows = jnp.concatenate(shifted, axis=1).reshape(batch, window.size * n_out, -1)
    products = rows @ x.reshape(batch, -1, n_in)
    return products.sum(axis=0).reshape(*window.shape, n_out, n_in).mT


def _vendor_input_gradient(
    dy: jax.Array, weight: jax.Array, window: Window
) -> jax.Array:
    first = dy[(slice(None), *[slice(1)] * (dy.ndim - 1))]
    x = jnp.broadcast_to(first, (len(dy), *window.spatial, weight.shape[-2]))
    return jax.vjp(lambda x: vendor_convolve(x, weight, window), x)[1](dy)[0]


def _vendor_weight_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    weight = jnp.zeros((*window.shape, x.shape[-1], dy.shape[-1]), x.dtype)
    weight = vary(weight, jax.typeof(dy).mat.varying)
    return jax.vjp(lambda w: vendor_convolve(x, w, window), weight)[1](dy)[0]


_value = _on_cpu(_conv_value, vendor_convolve)
_input_gradient = _on_cpu(_conv_input_gradient, _vendor_input_gradient)
_weight_gradient = _on_cpu(_conv_weight_gradient, _vendor_weight_gradient)


@custom_rule
def convolve(x: jax.Array, weight: jax.Array, *, window: Window) -> jax.Array:
    """Convolve `(N, *spatial, n_in)` with `(*kernel, n_in, n_out)`."""
    return _value(x, weight, window)


@convolve.def_rrule
def _convolve_rrule(x: jax.Array, weight: jax.Array, *, window: Window) -> Any:
    def pullback(dy: jax.Array) -> tuple[Thunk, Thunk]:
        return (
            Thunk(lambda: _input_gradient(dy, weight, window)),
            Thunk(lambda: _weight_gradient(x, dy, window)),
        )

    return convolve(x, weight, window=window), pullback


@convolve.def_frule
def _convolve_frule(primals: Any, tangents: Any, *, window: Window) -> Any:
    return jax.jvp(lambda x, w: vendor_convolve(x, w, window), primals, tangents)


convolve.def_example(
    lambda: (
        jax.random.normal(jax.random.key(0), (2, 5, 4, 2)),
        jax.random.normal(jax.random.key(1), (3, 2, 2, 3)),
    ),
    kwargs={"window": make_window("Conv", (5, 4), (3, 2), (2, 1), 1, "same")},
)
