"""The spatial transformer of Jaderberg et al. (2015)."""

import math
from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from chainrax import interp
from chainrax._support.messages import describe
from chainrax._support.validation import check_batches, sizes_per_axis, spatial_rank
from chainrax.layers._base.dtypes import match_inputs
from chainrax.layers._base.entries import as_layer
from chainrax.layers._base.fields import pixel_centres
from chainrax.layers._base.inner_call import call_inner
from chainrax.layers._base.keywords import check_keywords
from chainrax.layers._base.layer import Layer, constant
from chainrax.layers._base.layer_path import inside, locate
from chainrax.layers._base.ties import refuse_ties
from chainrax.layers._warps import (
    Affine,
    FreeForm,
    Projective,
    ThinPlateSpline,
    Warp,
)

_WARPS: dict[str, Warp] = {
    "affine": Affine(),
    "projective": Projective(),
    "thin_plate_spline": ThinPlateSpline(),
    "free_form": FreeForm(),
}


class SpatialTransformer(Layer):
    """Resample each image along a map that a localizer predicts from it.

    It maps `(N, *spatial, C)` to `(N, *out_shape, C)`, for images and volumes. The
    localizer's outputs are an offset from the identity, so start its last layer at
    zero. The map goes from output to input, with x before y, from -1 to 1 between the
    outer pixels' edges.

    Attributes:
        localizer: A network that maps the images to `(N, transform.size(D))`, for D
            spatial axes: six numbers for an affine map in 2-D. A `key` and other
            keywords are passed on to it, as in a Chain.
        transform: `Affine()`, `Projective()`, `ThinPlateSpline(points)` or
            `FreeForm(points)`, or the name of one in snake case. Or a warp of your own:
            an object with `size(rank)`, how many parameters it takes for that many
            spatial axes, and `__call__(parameters, shape)`, which turns `(N, size)`
            into a sampling grid `(N, *shape, rank)`.
        out_shape: The output's spatial shape; by default the input's.
        degree: This and the remaining attributes go to `interp.sample`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from chainrax.layers import Chain, Dense, SpatialTransformer, flatten
        >>> localizer = Chain(flatten, Dense(jnp.zeros((64, 6))))
        >>> shrink = SpatialTransformer(localizer, out_shape=(4, 4))
        >>> shrink(jnp.ones((5, 8, 8, 1))).shape
        (5, 4, 4, 1)
    """

    localizer: Any
    _: KW_ONLY
    transform: Warp | str = constant(Affine())
    out_shape: tuple[int, ...] | None = constant(None)
    degree: int = constant(2)
    boundary: str | None = constant(None)
    grid: str = constant("on_cell")
    extrapolate: str | None = constant(None)
    fill: float = constant(0.0)
    prefilter: bool = constant(True)
    backend: str = constant("auto")

    def __post_init__(self) -> None:
        is_foreign = not isinstance(self.localizer, Layer)
        if is_foreign:
            refuse_ties({"localizer": self.localizer}, "SpatialTransformer")
        if is_foreign and any(map(callable, jax.tree.leaves(self.localizer))):
            localizer = as_layer(self.localizer, "SpatialTransformer.localizer")
            object.__setattr__(self, "localizer", localizer)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"edition": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("edition", 1) == 1:
            # Such a pickle holds "fill" even if that was left open.
            is_open = self.extrapolate == "fill"
            old = self.replace(extrapolate=None) if is_open else self
            vars(self).update(vars(old._with_first_defaults()))

    def _with_first_defaults(self) -> Self:
        """What the open options meant in format 1, and in pickles of that time."""
        if self.degree == 1 and self.boundary is None:
            return self.replace(boundary="line")
        if self.boundary == "periodic" and self.extrapolate is None:
            return self.replace(extrapolate="fill")
        return self

    def _settings(self) -> dict[str, object]:
        found = super()._settings()
        del found["backend"]
        if isinstance(self.transform, str):
            found["transform"] = _WARPS.get(self.transform)
        if self.extrapolate is None:
            found["extrapolate"] = "periodic" if self.boundary == "periodic" else "fill"
        return found

    def _inner_layers(self) -> tuple[Any]:
        return (self.localizer,)

    def __call__(
        self, x: ArrayLike, *, key: jax.Array | None = None, **options: object
    ) -> jax.Array:
        x = match_inputs(self, "SpatialTransformer", jnp.asarray(x))
        return self.resample(x, self._grid(x, key, options))

    def _grid(
        self, x: ArrayLike, key: jax.Array | None, options: dict[str, Any]
    ) -> jax.Array:
        # A subclass's `sampling_grid` need not take a key.
        return self.sampling_grid(x, **options, **({} if key is None else {"key": key}))

    def sampling_grid(
        self, x: ArrayLike, *, key: jax.Array | None = None, **options: object
    ) -> jax.Array:
        """Where each output pixel reads: `(N, *out_shape, D)`, as for `grid_sample`."""
        x, where = jnp.asarray(x), locate(self)
        rank = spatial_rank(where, "the input", x)
        warp = self._warp()
        parameters = self._localize(x, key, options)
        size = warp.size(rank)
        if (
            parameters.shape[:1] != x.shape[:1]
            or math.prod(parameters.shape[1:]) != size
        ):
            raise ValueError(
                f"{where}: for inputs of shape {x.shape}, which are (N, *spatial, C), "
                f"{warp} needs the localizer to return shape ({len(x)}, {size}), but "
                f"it returned {parameters.shape}. Change its last layer."
            )
        if parameters.dtype != jnp.float64:
            parameters = parameters.astype(jnp.float32)
        shape = sizes_per_axis(
            where, "out_shape", self.out_shape or x.shape[1:-1], rank
        )
        grid = warp(parameters.reshape(len(x), size), shape)
        if getattr(grid, "shape", None) != (len(x), *shape, rank):
            raise ValueError(
                f"{where}: the transform {warp} must return a grid (N, *shape, rank), "
                f"here {(len(x), *shape, rank)}, but returned {describe(grid)}. "
                "interp.affine_grid makes such a grid from matrices."
            )
        return grid

    def _warp(self) -> Warp:
        warp = self.transform
        if isinstance(warp, str) and warp in _WARPS:
            return _WARPS[warp]
        has_methods = callable(warp) and callable(getattr(warp, "size", None))
        if isinstance(warp, str | type) or not has_methods:
            raise ValueError(
                f"{locate(self)}: transform must be an instance such as Affine(), one "
                f"of {list(_WARPS)}, or an object with the methods size(rank) and "
                f"__call__(parameters, shape), but is {warp!r}."
            )
        return warp

    def _localize(
        self, x: jax.Array, key: jax.Array | None, options: dict[str, object]
    ) -> jax.Array:
        check_keywords(self, options)
        try:
            with inside("SpatialTransformer", "localizer"):
                return call_inner(self.localizer, x, key, options)
        except ValueError as error:
            if x.ndim == 3:
                error.add_note(
                    f"SpatialTransformer took {x.shape} for a batch of 1-D signals. "
                    "If it is one image, pass x[None]."
                )
            raise

    def displacement(
        self, x: ArrayLike, *, key: jax.Array | None = None, **options: object
    ) -> jax.Array:
        """`sampling_grid` minus the identity: the field that regularizers take.

        It points from each output pixel to the place where that pixel reads. Its last
        axis has x first, the reverse of the array's axes, and each component is in
        units of half the input's extent along its axis. In the input's pixels and the
        order of its axes, it is `field[..., ::-1] * np.array(x.shape[1:-1]) / 2`.
        """
        grid = self._grid(x, key, options)
        return grid - pixel_centres(grid.shape[1:-1]).astype(grid.dtype)[None]

    def resample(self, x: ArrayLike, grid: ArrayLike) -> jax.Array:
        """Sample `x` on a `sampling_grid`, which may come from other images."""
        x, grid = jnp.asarray(x), jnp.asarray(grid)
        check_batches("SpatialTransformer.resample", "grid", x, grid)
        sizes = np.array(x.shape[1:-1], grid.dtype).reshape(*[1] * (grid.ndim - 1), -1)
        return interp.sample(
            x,
            (grid[..., ::-1] + 1) * (sizes / 2) - 0.5,
            self.degree,
            boundary=self.boundary,
            grid=self.grid,
            extrapolate=self.extrapolate,
            fill=self.fill,
            prefilter=self.prefilter,
            backend=self.backend,
        )
