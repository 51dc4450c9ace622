"""`jax.scipy`: special functions, distributions and rotations, against SciPy."""

import numpy as np
import scipy.ndimage
import scipy.special
import scipy.stats
from jax.scipy import ndimage, special, stats
from jax.scipy.spatial.transform import Rotation
from scipy.spatial.transform import Rotation as SciPyRotation

from tests.check.real.case import Draws, at, right, wrong

draw = Draws(2)


def function(truth, title, *args):
    """The function of `jax.scipy.special` that the title starts with."""
    name = title.split()[0]
    return truth(
        title, getattr(special, name), *args, reference=getattr(scipy.special, name)
    )


def density(truth, title, *args):
    """The method of `jax.scipy.stats` that the title starts with."""
    family, method = title.split()[0].split(".")
    ours, theirs = (getattr(getattr(m, family), method) for m in (stats, scipy.stats))
    return truth(title, ours, *args, reference=theirs)


def rotation(truth, title, vector):
    return truth(
        title,
        lambda v: Rotation.from_rotvec(v).as_matrix(),
        vector,
        reference=lambda v: SciPyRotation.from_rotvec(v).as_matrix(),
    )


CASES = [
    function(right, "gammaln", at(0.1, 1, 2, 30)),
    function(right, "digamma", at(0.2, 1, 7)),
    function(right, "betaln", at(0.5, 1, 20), at(2, 1, 9)),
    function(right, "erfinv", at(-0.99, 0, 0.5)),
    function(right, "ndtri", at(0.01, 0.5, 0.9)),
    function(right, "log_ndtr", at(-6, -1, 0, 3)),
    function(right, "logit", at(0.01, 0.5, 0.98)),
    function(right, "gammainc", at(0.5, 1, 4), at(0.3, 1, 6)),
    function(right, "i0e", at(-2, 0.5, 12)),
    function(wrong, "i0 at 0", at(0, 1)),
    function(right, "i1 at 0", at(0, 1)),
    function(right, "xlogy", at(0.5, 2), at(3, 1)),
    function(right, "xlogy at 0", at(0, 1), at(3, 2)),
    function(right, "entr", at(0.01, 0.5, 1)),
    function(right, "rel_entr", at(0.2, 1), at(0.5, 1)),
    function(right, "spence", at(0.3, 0.8, 4)),
    function(wrong, "spence between 1 and 2", at(1.2)),
    function(wrong, "spence at 1", at(1, 2.5)),
    function(right, "poch", at(1.5, 3), at(0.5, 2)),
    function(right, "poch at 0", at(1.5, 3), at(0, 2)),
    function(right, "hyp1f1", at(0.7), at(1.9), at(1.2)),
    function(wrong, "hyp1f1 with a = 0", at(0), at(1.9), at(1.2)),
    function(right, "sici", at(0.5, 3, 9)),
    function(right, "fresnel", at(0, 0.4, 2)),
    density(right, "norm.logcdf", at(-4, 0, 2), at(0.2), at(1.3)),
    density(right, "t.logpdf", draw.normal(3), at(4), at(0.1), at(2)),
    density(right, "beta.logpdf", at(0.1, 0.7), at(2), at(3.5)),
    density(right, "beta.logpdf with a = 1", at(0.1, 0.7), at(1), at(1)),
    density(right, "gamma.logpdf with a = 1", at(0.4, 3), at(1)),
    density(right, "laplace.cdf at its centre", at(0, 1), at(0), at(2)),
    density(right, "vonmises.logpdf", at(-1, 0, 2), at(3)),
    density(right, "truncnorm.logpdf", at(0, 0.5), at(-1), at(2)),
    density(right, "gennorm.logpdf", at(-0.4, 1), at(1.5)),
    rotation(right, "a rotation vector", draw.normal(3)),
    rotation(wrong, "a rotation vector of 0", np.zeros(3)),
    right(
        "map_coordinates",
        lambda image, points: ndimage.map_coordinates(image, list(points), 1),
        draw.normal(4, 4),
        draw.uniform(0.1, 2.9, 2, 5),
        reference=lambda image, p: scipy.ndimage.map_coordinates(image, p, order=1),
    ),
]
