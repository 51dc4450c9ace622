"""The geometry of a sliding window, shared by convolution and pooling."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from chainrax._support.validation import sizes_per_axis

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]


class Window(NamedTuple):
    """A window that slides over the middle axes of `(N, *spatial, C)`."""

    spatial: tuple[int, ...]
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        """How many samples one window holds."""
        return math.prod(self.shape)

    @property
    def reach(self) -> tuple[int, ...]:
        """How far one window extends along each axis."""
        axes = zip(self.shape, self.dilation, strict=True)
        return tuple((k - 1) * d + 1 for k, d in axes)

    @property
    def padded(self) -> tuple[int, ...]:
        """The input's spatial shape after padding."""
        return tuple(
            n + sum(pad) for n, pad in zip(self.spatial, self.padding, strict=True)
        )

    @property
    def out(self) -> tuple[int, ...]:
        """The output's spatial shape."""
        axes = zip(self.padded, self.reach, self.stride, strict=True)
        return tuple((n - reach) // s + 1 for n, reach, s in axes)

    def taps(self, x: jax.Array, fill: Any = 0, *, first: int = 1) -> list[jax.Array]:
        """For each place in the window, the samples that it sees as the window slides.

        The spatial axes of `x` start at axis `first`.
        """
        before, after = first, x.ndim - first - len(self.shape)
        if self.padded != self.spatial:
            widths = [(0, 0)] * before + list(self.padding) + [(0, 0)] * after
            x = jnp.pad(x, widths, constant_values=jnp.asarray(fill, x.dtype))
        return [
            lax.slice(
                x,
                (0,) * before + start + (0,) * after,
                x.shape[:before] + self._stop(start) + x.shape[x.ndim - after :],
                (1,) * before + self.stride + (1,) * after,
            )
            for start in self._starts()
        ]

    def spread(self, taps: Sequence[jax.Array], *, first: int = 1) -> list[jax.Array]:
        """Put each tap back in its place, among zeros: they sum to the adjoint."""
        spread = []
        for start, tap in zip(self._starts(), taps, strict=True):
            widths = [(0, 0, 0)] * tap.ndim
            for axis, stop in enumerate(self._stop(start)):
                low = self.padding[axis][0]
                widths[first + axis] = (
                    start[axis] - low,
                    self.spatial[axis] + low - stop,
                    self.stride[axis] - 1,
                )
            spread.append(lax.pad(tap, jnp.zeros((), tap.dtype), widths))
        return spread

    def _starts(self) -> list[tuple[int, ...]]:
        axes = zip(self.shape, self.dilation, strict=True)
        return list(itertools.product(*(range(0, k * d, d) for k, d in axes)))

    def _stop(self, start: tuple[int, ...]) -> tuple[int, ...]:
        axes = zip(start, self.out, self.stride, strict=True)
        return tuple(first + (n - 1) * s + 1 for first, n, s in axes)


def one_spelling(padding: Padding, **sizes: Sizes) -> dict[str, object]:
    """A layer's options, with 2 for `(2, 2)` and 0 for `"valid"`."""

    def shortest(value: object) -> object:
        if not isinstance(value, tuple):
            return value
        items = tuple(map(shortest, value))
        is_uniform = len(set(items)) == 1 and not isinstance(items[0], tuple)
        return items[0] if is_uniform else items

    if isinstance(padding, str):
        padding = 0 if padding.lower() == "valid" else padding.lower()
    return {name: shortest(x) for name, x in (sizes | {"padding": padding}).items()}


def window_options(
    where: str,
    spatial: tuple[int, ...],
    shape: tuple[int, ...],
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
) -> Window:
    """Check a layer's options. The window need not fit into `spatial`."""
    strides = sizes_per_axis(where, "stride", stride, len(shape))
    dilations = sizes_per_axis(where, "dilation", dilation, len(shape))
    window = Window(spatial, shape, strides, dilations, ())
    pairs = _padding_pairs(where, padding, spatial, window.reach, strides)
    return window._replace(padding=pairs)


def make_window(where: str, *options: Any) -> Window:
    """`window_options`, for the spatial shape of an actual input."""
    window = window_options(where, *options)
    if min(window.out) < 1:
        raise ValueError(
            f"{where}: the window spans {window.reach}, but the input's spatial shape "
            f"is only {window.padded}. Inputs are (..., *spatial, channels): use a "
            "larger input, a smaller window or more padding."
        )
    return window


def _padding_pairs(
    where: str,
    padding: Any,
    spatial: tuple[int, ...],
    reach: tuple[int, ...],
    stride: tuple[int, ...],
) -> tuple[tuple[int, int], ...]:
    if isinstance(padding, str) and padding.lower() in ("valid", "same"):
        pairs = lax.padtype_to_pads(spatial, reach, stride, padding.upper())
        return tuple((int(low), int(high)) for low, high in pairs)
    axes = padding if isinstance(padding, tuple | list) else [padding] * len(reach)
    given = [axis if isinstance(axis, tuple | list) else (axis, axis) for axis in axes]
    if len(given) != len(reach) or not all(map(_is_padding_pair, given)):
        raise ValueError(
            f'{where}: padding must be "valid", "same", an integer from 0 up, or one '
            f"such integer or (before, after) pair for each of the {len(reach)} "
            f"spatial axes, but is {padding!r}."
        )
    return tuple((operator.index(low), operator.index(high)) for low, high in given)


def _is_padding_pair(pair: Sequence[Any]) -> bool:
    return len(pair) == 2 and all(hasattr(n, "__index__") and n >= 0 for n in pair)


def as_batch(x: jax.Array, rank: int, where: str) -> tuple[jax.Array, tuple[int, ...]]:
    """Give `x` exactly one batch axis, and return the batch shape that it had."""
    if x.ndim <= rank:
        raise ValueError(
            f"{where} expects {rank} spatial axes and then channels, but got an input "
            f"of shape {x.shape}. Add a channel axis with x[..., None]."
        )
    batch = x.shape[: -rank - 1]
    return x.reshape(math.prod(batch), *x.shape[-rank - 1 :]), batch


def batch_sharding(x: jax.Array) -> Any:
    """On an explicit mesh, the sharding of the batch axis alone. Else None."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return sharding.update(spec=jax.P(sharding.spec[0]))
