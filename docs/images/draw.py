"""Draw the pictures of the interpolation guide."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from chainrax import interp

DATA = np.array([1.0, 2.5, 1.5, 0.5, 1.2, 2.8])


def draw(name, x, splines):
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).ravel()
    for axes, (title, spline) in zip(panels, splines.items(), strict=False):
        axes.axvspan(-0.5, len(DATA) - 0.5, color="0.93")
        axes.plot(x, spline(x))
        axes.plot(DATA, "ko", markersize=4)
        axes.set(title=title, ylim=(-2, 5))
        axes.tick_params(labelbottom=True)
    for axes in panels[len(splines) :]:
        axes.set_visible(False)
    figure.savefig(Path(__file__).with_name(name), dpi=80)


if __name__ == "__main__":
    boundaries = ["line", "flat", "free", "reflect", "periodic"]
    draw(
        "boundaries.png",
        np.linspace(-0.5, 5.5, 300),
        {
            b: interp.interpolate(DATA, interp.BSpline(3, boundary=b))
            for b in boundaries
        },
    )
    modes = ["fill", "blend", "flat", "line", "periodic", "reflect"]
    draw(
        "extrapolations.png",
        np.linspace(-5, 10, 900),
        {
            m: interp.interpolate(DATA, interp.BSpline(3), extrapolate=m, fill=0.0)
            for m in modes
        },
    )
