"""Differentiable B-spline interpolation, with a native kernel for CPUs."""

from chainrax._support.pickles import publish
from chainrax.interp._backends.loader import backend_info
from chainrax.interp._bspline import BSpline, NoInterp
from chainrax.interp._interpolant import Interpolant
from chainrax.interp._interpolate import interpolate
from chainrax.interp._sample import identity_grid, sample, splat
from chainrax.interp._scipy import map_coordinates
from chainrax.interp._torch import affine_grid, grid_sample

__all__ = [
    "BSpline",
    "Interpolant",
    "NoInterp",
    "affine_grid",
    "backend_info",
    "grid_sample",
    "identity_grid",
    "interpolate",
    "map_coordinates",
    "sample",
    "splat",
]

publish(__name__)
