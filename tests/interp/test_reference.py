"""Against values that Interpolations.jl 0.16.3 (MIT licence) computed."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from chainrax import interp

CASES = json.loads(Path(__file__).with_name("interpolations.json").read_text())["cases"]


def entry(axis):
    if axis["degree"] is None:
        return interp.NoInterp()
    boundary = None if axis["boundary"] == "none" else axis["boundary"]
    return interp.BSpline(axis["degree"], boundary=boundary, grid=axis["grid"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_values_gradients_and_hessians(case, x64):
    options = {} if case["fill"] is None else {"fill": case["fill"]}
    options["extrapolate"] = case["extrapolation"].replace("none", "fill")

    @jax.jit
    def derivatives(data, points):
        spline = interp.interpolate(data, list(map(entry, case["axes"])), **options)
        return spline(*points), spline.gradient(*points), spline.hessian(*points)

    results = derivatives(np.array(case["data"]), np.array(case["points"], float).T)
    for order, name in enumerate(["value", "gradient", "hessian"]):
        rows = zip(
            np.asarray(results[order]), case[name], case["continuity"], strict=True
        )
        for actual, expected, continuity in rows:
            if expected is not None and (continuity >= order or order == 0):
                np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)
