"""The CUDA kernels' own source against float64. `make sanitize` runs this file too."""

import os

import jax
import numpy as np
import pytest
import scipy.ndimage

from chainrax import interp
from chainrax.interp._backends.cuda import source
from tests.interp.cuda import cases

pytestmark = pytest.mark.usefixtures("kernels")

QUICK = (0, 1, 3, 4, 5, 6, 9)
SEEDS = range(int(os.environ.get("CHAINRAX_CUDA_CASES", 24)))


@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in SEEDS],
)
def test_random_options_and_hostile_numbers(seed):
    case = cases.random_case(seed)
    assert cases.error(case, "native") < cases.TOLERANCE, case.title


@pytest.mark.parametrize(
    ("shape", "degree", "dtype"),
    [
        ((3, 300, 2), 3, np.float32),
        pytest.param((2, 203, 9), 5, np.float64, marks=pytest.mark.slow),
    ],
)
def test_a_nan_spoils_all_of_its_line_and_no_other(shape, degree, dtype, x64):
    signals = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    x = np.arange(0, shape[1] - 1, 0.75)
    expected = np.apply_along_axis(
        scipy.ndimage.map_coordinates,
        1,
        np.float64(signals),
        [x],
        None,
        degree,
        "mirror",
    )
    signals[0, 0, 1], signals[1, -1, 0] = np.nan, np.inf
    expected[0, :, 1] = expected[1, :, 0] = np.nan
    options = {"boundary": "reflect", "grid": "on_grid", "backend": "native"}
    found = interp.sample(signals, dtype(x)[None, :, None], degree, **options)
    assert cases.distance(found, expected, dtype) < 30


@pytest.mark.slow
def test_indexed_axes_and_integer_coordinates():
    rng = np.random.default_rng(0)
    data = rng.standard_normal((3, 5, 6, 2), np.float32)
    spec = [interp.NoInterp(), interp.BSpline(1), interp.BSpline(0), interp.NoInterp()]
    coords = rng.integers(-1, 6, (4, 100))

    def results(backend):
        def lookup(data):
            return interp.interpolate(data, spec, fill=7.0, backend=backend)(*coords)

        y, pullback = jax.vjp(lookup, data)
        return y, *pullback(y)

    jitted = jax.jit(results, static_argnums=0)
    for pair in zip(jitted("native"), jitted("xla"), strict=True):
        assert cases.distance(*pair, np.float32) < 30


@pytest.mark.slow
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(source, "_MAX_SHORT_INDEX", 0)
    assert "Index = long long" in source._opening(np.float32, [1])
    jax.clear_caches()
    assert cases.error(cases.random_case(3), "native") < cases.TOLERANCE
