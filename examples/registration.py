"""Register an MRI slice to a warped copy: coarse to fine, affine and then free-form."""

import argparse
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib import cbook
from matplotlib.figure import Figure
from scipy import ndimage

from chainrax import interp, regularizers

SIZE = 256
CUBIC = [interp.BSpline(3)] * 2  # Two axes, so a third one holds a vector.
# For each stage: the pixels between the points that are compared, and between the
# control points, of which the affine stages have none.
STAGES = [(8, None), (4, None), (4, 64), (2, 32), (1, 16)]
STIFFNESS = 1e-6


def load_slice():
    """The head scan in Matplotlib's sample data, from 0 to 1."""
    with cbook.get_sample_data("s1045.ima.gz") as file:
        pixels = np.frombuffer(file.read(), ">u2").reshape(SIZE, SIZE)
    return np.float32(pixels / pixels.max())


def known_warp(points):
    """A turn of 8 degrees, a stretch and a shift, with waves of up to 5 pixels."""
    cos, sin = np.cos(np.radians(8)), np.sin(np.radians(8))
    matrix = np.array([[1.05 * cos, -sin], [sin, 0.95 * cos]])
    y, x = np.moveaxis(points, -1, 0)
    waves = np.stack([np.sin(x / 24) * np.cos(y / 37), np.cos(y / 21 + x / 50)], -1)
    return (points - SIZE / 2) @ matrix.T + SIZE / 2 + (6, -4) + waves * (5, 4)


def warp(model, points):
    """Where in the moving image each of the fixed image's `points` lies."""
    affine, field = model
    centred = 2 * points / SIZE - 1
    moved = points + centred @ affine[:2] + affine[2:]
    return moved if field is None else moved + field(points[..., 0], points[..., 1])


def refine(field, spacing):
    """A displacement with control points `spacing` apart, which starts as `field`."""
    lattice = spacing * interp.identity_grid([SIZE // spacing + 1] * 2)
    moves = 0 * lattice if field is None else field(lattice[..., 0], lattice[..., 1])
    return interp.interpolate(moves, CUBIC).scale(spacing=spacing)


@functools.partial(jax.jit, static_argnames=("stride", "steps"))
def fit(model, moving, fixed, stride, steps):
    points = interp.identity_grid(fixed.shape)[::stride, ::stride]
    image = interp.interpolate(moving, CUBIC, extrapolate="flat")

    def loss(model):
        places, field = warp(model, points), model[1]
        warped = image(places[..., 0], places[..., 1])
        mismatch = jnp.mean((warped - fixed[::stride, ::stride]) ** 2)
        if field is None:
            return mismatch
        bending = regularizers.bending_energy(
            field.coefficients[None], spacing=field.spacing.tolist()
        )
        return mismatch + STIFFNESS * bending

    # Adam's rate is about the pixels that one step moves a point.
    optimizer = optax.adam(optax.cosine_decay_schedule(stride / 8, steps), eps=1e-12)

    def step(carry, _):
        model, state = carry
        updates, state = optimizer.update(jax.grad(loss)(model), state)
        return (optax.apply_updates(model, updates), state), None

    return jax.lax.scan(step, (model, optimizer.init(model)), length=steps)[0][0]


def least_jacobian(model, points):
    """The least determinant of the warp's Jacobian. Below 0, the image is folded."""
    jacobians = jax.vmap(jax.jacfwd(lambda point: warp(model, point[None])[0]))
    return float(np.linalg.det(jax.jit(jacobians)(points.reshape(-1, 2))).min())


def carry_labels(labels, places):
    """Order 0 picks labels, where any other order would mix them."""
    return interp.map_coordinates(labels, np.moveaxis(places, -1, 0), order=0)


def draw(path, fixed, moving, warped, places, errors, labels):
    figure = Figure(figsize=(11, 7.4), layout="constrained")
    (before, after, carried), (target, grid, error) = figure.subplots(2, 3)
    for axes, name, image in ((before, "before", moving), (after, "after", warped)):
        axes.imshow(np.stack([image, fixed, image], -1).clip(0, 1))
        axes.set_title(f"{name} (fixed in green)")
    carried.imshow(labels, cmap="cividis", interpolation="nearest")
    carried.set_title("labels, carried along")
    target.imshow(fixed, cmap="gray", vmin=0)
    target.set_title("fixed")
    grid.imshow(moving, cmap="gray")
    for lines in (places[::12], places[:, ::12].swapaxes(0, 1)):
        grid.plot(lines[..., 1].T, lines[..., 0].T, color="C1", linewidth=0.5)
    grid.set(title="moving, and the warp found", xlim=(0, SIZE), ylim=(SIZE, 0))
    figure.colorbar(error.imshow(errors, vmin=0, vmax=0.1), extend="max")
    error.set_title("error in pixels")
    for axes in (before, after, carried, target, grid, error):
        axes.set_axis_off()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=200, help="for each stage")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error}")

    moving, points = load_slice(), np.asarray(interp.identity_grid((SIZE, SIZE)))
    labels = np.digitize(ndimage.gaussian_filter(moving, 1), [0.1, 0.4, 0.65])
    # Another interpolator and some noise, so that no exact solution exists.
    truth = known_warp(points)
    fixed = ndimage.map_coordinates(moving, np.moveaxis(truth, -1, 0), order=5)
    fixed += np.random.default_rng(0).normal(0, 0.005, fixed.shape)
    true_labels = np.asarray(carry_labels(labels, truth))
    head = ndimage.binary_fill_holes(true_labels > 0)  # Only there can a warp be seen.

    def report(stage, places):
        errors = np.linalg.norm(places - truth, axis=-1)
        median, tail = np.percentile(errors[head], [50, 95])
        print(f"{stage:28} median error {median:.3f} pixels, 95% below {tail:.2f}")
        return np.where(head, errors, np.nan)

    print("Distances from the known warp, within the head:")
    report("unregistered", points)
    model = jnp.zeros((3, 2)), None
    for stride, spacing in STAGES:
        if spacing is not None:
            model = model[0], refine(model[1], spacing)
        # Blurring first keeps the coarse stages from aliasing.
        pair = (ndimage.gaussian_filter(x, (stride - 1) / 2) for x in (moving, fixed))
        model = fit(model, *pair, stride, options.steps)
        places = np.asarray(jax.jit(warp)(model, points))
        kind = "affine" if spacing is None else f"free-form every {spacing}"
        errors = report(f"1/{stride} size, {kind}", places)

    carried = np.asarray(carry_labels(labels, places))
    print(f"Least Jacobian determinant: {least_jacobian(model, points):.2f}")
    print(
        f"Right labels in the head: {np.mean((labels == true_labels)[head]):.1%} "
        f"before, {np.mean((carried == true_labels)[head]):.1%} after"
    )
    warped = interp.sample(moving[None, ..., None], places[None], 3)[0, ..., 0]
    path = options.out / "registration.png"
    draw(path, fixed, moving, warped, places, errors, carried)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
