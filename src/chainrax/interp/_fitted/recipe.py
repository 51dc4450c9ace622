"""An interpolant's options, and the pipeline that follows from them."""

import dataclasses
import functools
import math
from typing import Any, Literal

from chainrax.interp._bspline import BSpline, NoInterp, settled
from chainrax.interp._core.pipeline import Pipeline, make_pipeline
from chainrax.interp._uneven.pipeline import UnevenPipeline, make_uneven_pipeline

Spec = tuple[BSpline | NoInterp, ...]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options that an interpolant was given, as plain values that can be stored.

    Attributes:
        extrapolate: None along a periodic axis for which none was named.
        fixed_fill: A fill that is not finite, or "". See `Plan`.
        uneven: Which of the interpolated axes have points.
        axes: Whether origin, spacing and points are plain leaves, or are held. A spline
            that has none counts as trainable, since Orbax notes even a None.
    """

    extrapolate: tuple[str | None, ...]
    prefilter: bool
    backend: str
    fixed_fill: str
    uneven: tuple[int, ...] = ()
    axes: Literal["trainable", "constant"] = "trainable"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if plan := state.get("plan"):  # Version 0.1 stored the whole pipeline.
            modes = tuple(
                "blend" if padding == "constant" else axis.extrapolate
                for axis, (*_, padding) in zip(plan.axes, state["margins"], strict=True)
            )
            filtered = state["filtering"] is not None
            state = vars(Recipe(modes, filtered, plan.backend, plan.fixed_fill))
        vars(self).update(state)


class Stored:
    """The fields of a `Plan` or an `Axis` in a pickle of version 0.1."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """What follows from the options, for data of one shape.

    Attributes:
        dims: Which of the data's axes are interpolated.
        splines: One for each of those, with nothing left open. So are the modes.
    """

    dims: tuple[int, ...]
    splines: tuple[BSpline, ...]
    modes: tuple[str, ...]
    pipeline: Pipeline | UnevenPipeline


@functools.lru_cache(maxsize=256)
def layout_for(recipe: Recipe, spec: Spec, shape: tuple[int, ...]) -> Layout:
    """How to fit and evaluate data of `shape`."""
    given = {dim: kind for dim, kind in enumerate(spec) if isinstance(kind, BSpline)}
    splines, modes = zip(*map(settled, given.values(), recipe.extrapolate), strict=True)
    sizes = [shape[dim] for dim in given]
    indexed = [shape[dim] for dim in range(len(spec)) if dim not in given]
    options: dict[str, Any] = {
        "filtered": recipe.prefilter,
        "backend": recipe.backend,
        "channels": math.prod(shape[len(spec) :]),
        "slices": math.prod(indexed) if indexed else 0,
        "fixed_fill": recipe.fixed_fill,
    }
    uneven = tuple(k for k, s in enumerate(splines) if k in recipe.uneven or s.monotone)
    pipeline = (
        make_uneven_pipeline(splines, sizes, modes, uneven, **options)
        if uneven
        else make_pipeline("interpolate", splines, sizes, modes, **options)
    )
    return Layout(tuple(given), splines, modes, pipeline)
