"""Train a spatial transformer on rotated, scaled and shifted digits."""

import argparse
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import track

from chainrax import interp, regularizers
from chainrax.layers import Chain, Conv, Dense, MaxPool, SpatialTransformer, flatten

if __package__:
    from examples import digits
else:
    import digits


def make_model(key, *, transformer=True):
    keys, relu, zeros = jax.random.split(key, 5), jax.nn.relu, jax.nn.initializers.zeros
    localizer = Chain(
        flatten,
        Dense.init(784, 32, relu, key=keys[0]),
        Dense.init(32, 6, key=keys[1], weight_init=zeros),  # starts at the identity
    )
    classifier = Chain(
        Conv.init((2, 2), 1, 16, relu, key=keys[2]),
        MaxPool((2, 2)),
        Conv.init((2, 2), 16, 8, relu, key=keys[3]),
        MaxPool((2, 2)),
        flatten,
        Dense.init(288, 10, key=keys[4]),
    )
    return (
        Chain(SpatialTransformer(localizer), classifier) if transformer else classifier
    )


@jax.jit
def distort(images, key):
    """Rotate within 45 degrees, scale by 0.7 to 1.2, and shift within 4 pixels."""
    low = jnp.array([[-jnp.pi / 4, 0.7, -4, -4]])
    high = jnp.array([[jnp.pi / 4, 1.2, 4, 4]])
    draws = jax.random.uniform(key, (len(images), 4), minval=low, maxval=high)
    angle, scale, dx, dy = draws.T
    cos, sin, dx, dy = jnp.cos(angle) / scale, jnp.sin(angle) / scale, dx / 14, dy / 14
    theta = jnp.array(
        [[cos, -sin, sin * dy - cos * dx], [sin, cos, -sin * dx - cos * dy]]
    )
    grid = interp.affine_grid(jnp.moveaxis(theta, -1, 0), images.shape)
    return interp.grid_sample(images, grid)


def train(model, data, key, *, steps, batch):
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    def loss(model, images, labels):
        fit = optax.softmax_cross_entropy_with_integer_labels(model(images), labels)
        return fit.mean() + 1e-5 * regularizers.l2(model)

    @jax.jit
    def step(model, state, data, number):
        pick, warp = jax.random.split(jax.random.fold_in(key, number))
        images, labels = data.take(jax.random.choice(pick, len(data.labels), (batch,)))
        value, gradient = jax.value_and_grad(loss)(model, distort(images, warp), labels)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, updates), state, value

    state, data, losses = optimizer.init(model), jax.device_put(data), []
    for number in track(range(steps), description="Training"):
        model, state, value = step(model, state, data, number)
        losses.append(float(value))
    return model, losses


def error_rate(model, images, labels):
    predict = jax.jit(lambda model, images: model(images).argmax(-1))
    chunks = [predict(model, images[k : k + 1000]) for k in range(0, len(images), 1000)]
    return float(np.mean(np.concatenate(chunks) != labels))


def draw(folder, images, rectified, curves):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.2), layout="constrained")
    rows = {"input": images, "rectified": rectified}
    for axes, (title, row) in zip(figure.subplots(2), rows.items(), strict=True):
        axes.imshow(np.hstack(row[..., 0]), cmap="gray_r", vmin=0, vmax=1)
        axes.set(ylabel=title, xticks=[], yticks=[])
    figure.savefig(folder / "rectified.png")

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for label, losses in curves.items():
        width = max(len(losses) // 60, 1)
        smooth = np.convolve(losses, np.ones(width) / width, "valid")
        axes.semilogy(np.arange(len(smooth)) + width, smooth, label=label)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    figure.savefig(folder / "learning_curve.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    try:
        training, test = digits.load(options.data)
        options.out.mkdir(parents=True, exist_ok=True)
    except (digits.DataError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"{len(training.labels):,} digits to train on, {len(test.labels):,} to test")

    init_key, train_key, test_key = jax.random.split(jax.random.key(options.seed), 3)
    images, curves = distort(test.images, test_key), {}
    for label in ("without the transformer", "with the transformer"):
        model = make_model(init_key, transformer="without" not in label)
        model, curves[label] = train(
            model, training, train_key, steps=options.steps, batch=options.batch
        )
        print(f"Test error {label}: {error_rate(model, images, test.labels):.1%}")
    draw(options.out, images[:12], model[0](images[:12]), curves)
    print(f"Wrote rectified.png and learning_curve.png to {options.out}")


if __name__ == "__main__":
    main()
