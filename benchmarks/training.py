"""A spatial transformer's training step, and a wide network's full-batch gradient."""

import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

sys.path.insert(0, str(Path(__file__).parents[1]))  # to run as a script too

from benchmarks import harness
from benchmarks.gathers import plain_sample
from chainrax import regularizers
from chainrax.layers import Chain
from examples.custom_layer import make_model as make_signed_model
from examples.spatial_transformer import make_model

OPTIMIZER = optax.adam(1e-3)


def stock_network(params: list[Any], x: jax.Array) -> jax.Array:
    """The same network from JAX's own operations, without a prefilter."""
    w1, b1, w2, b2, k1, c1, k2, c2, w3, b3 = params
    offsets = jax.nn.relu(x.reshape(len(x), -1) @ w1 + b1) @ w2 + b2
    theta = offsets.reshape(-1, 2, 3) + jnp.eye(2, 3)
    centres = (2 * jnp.arange(28) + 1) / 28 - 1
    base = jnp.stack([*jnp.meshgrid(centres, centres), jnp.ones((28, 28))], -1)
    grid = jnp.einsum("hwk,ndk->nhwd", base, theta)
    x = plain_sample(x, (grid[..., ::-1] + 1) * 14 - 0.5, 2)
    for kernel, bias in ((k1, c1), (k2, c2)):
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(
            x, kernel, (1, 1), "VALID", dimension_numbers=layout
        )
        x = lax.reduce_window(
            jax.nn.relu(x + bias), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
        )
    return x.reshape(len(x), -1) @ w3 + b3


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def jax_step(network: Any, params: Any, x: Any, labels: Any) -> harness.Contender:
    """One step of Adam. It returns the loss and the gradient first."""

    def step(params: Any, state: Any, x: Any, labels: Any) -> Any:
        loss, gradient = jax.value_and_grad(
            lambda p: cross_entropy(network(p, x), labels)
        )(params)
        updates, state = OPTIMIZER.update(gradient, state)
        return (loss, gradient), optax.apply_updates(params, updates), state

    return harness.compiled(step, params, OPTIMIZER.init(params), x, labels)


def torch_step(
    torch: Any, device: str, last: bool, params: Any, x: Any, labels: Any
) -> harness.Contender:
    """One step of Adam with bicubic sampling. It returns the loss."""
    F = torch.nn.functional
    layout = torch.channels_last if last else torch.contiguous_format
    tensors = [torch.tensor(np.array(p), device=device) for p in params]
    tensors = [
        t.permute(3, 2, 0, 1).clone(memory_format=layout) if t.ndim == 4 else t
        for t in tensors
    ]
    w1, b1, w2, b2, k1, c1, k2, c2, w3, b3 = (t.requires_grad_() for t in tensors)
    optimizer = torch.optim.Adam(tensors, 1e-3)
    images = (
        torch.tensor(x, device=device).permute(0, 3, 1, 2).clone(memory_format=layout)
    )
    targets = torch.tensor(labels, device=device).long()
    identity = torch.eye(2, 3, device=device)

    def run() -> Any:
        theta = (F.relu(images.flatten(1) @ w1 + b1) @ w2 + b2).view(
            -1, 2, 3
        ) + identity
        grid = F.affine_grid(theta, list(images.shape), align_corners=False)
        y = F.grid_sample(images, grid, mode="bicubic", align_corners=False)
        for kernel, bias in ((k1, c1), (k2, c2)):
            y = F.max_pool2d(F.relu(F.conv2d(y, kernel, bias)), 2)
        loss = F.cross_entropy(y.permute(0, 2, 3, 1).flatten(1) @ w3 + b3, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return harness.in_torch(torch, device, run)


def transformer(device: str, batch: int = 1000) -> dict[str, harness.Contender]:
    rng = np.random.default_rng(0)
    x, labels = (
        rng.random((batch, 28, 28, 1), np.float32),
        rng.integers(10, size=batch, dtype="i4"),
    )
    model = jax.tree.map(
        lambda p: p + np.float32(0.01 * rng.standard_normal(p.shape)),
        make_model(jax.random.key(0)),
    )
    params = jax.tree.leaves(model)
    found = {}
    for name, network, start in [
        ("chainrax", Chain.__call__, model),
        ("stock JAX", stock_network, params),
    ]:
        found[name] = jax_step(network, start, x, labels)
        with jax.enable_x64(True):
            wide = jax_step(
                network, jax.tree.map(np.float64, start), np.float64(x), labels
            ).run()
        harness.confirm(name, found[name].run()[0], wide[0], rtol=2e-2)
    torch, device = harness.load_torch(device)
    for name in ["PyTorch", "PyTorch, channels last"] if torch else []:
        found[name] = torch_step(torch, device, "last" in name, params, x, labels)
        torch.set_default_dtype(torch.float64)
        wide = torch_step(
            torch, device, False, map(np.float64, params), np.float64(x), labels
        ).run()
        torch.set_default_dtype(torch.float32)
        harness.confirm(name, found[name].run(), wide)
    return found


def full_batch() -> dict[str, harness.Contender]:
    rng = np.random.default_rng(0)
    x, labels = (
        rng.random((60_000, 784), np.float32),
        rng.integers(10, size=60_000, dtype="i4"),
    )
    model = make_signed_model(jax.random.key(0))

    def ours(model: Any, x: Any, labels: Any) -> Any:
        return cross_entropy(jax.vmap(model)(x), labels) + 1e-4 * regularizers.l2(model)

    def bare(params: list[Any], x: Any, labels: Any) -> Any:
        penalty = 0.0
        for start in range(0, len(params), 4):
            w_plus, w_minus, b_plus, b_minus = params[start : start + 4]
            x = x @ (w_plus - w_minus) + (b_plus - b_minus)
            x = jax.nn.relu(x) if start + 4 < len(params) else x
            penalty += jnp.sum(w_plus**2) + jnp.sum(w_minus**2)
        return cross_entropy(x, labels) + 1e-4 * penalty

    found = {
        "chainrax": harness.compiled(jax.grad(ours), model, x, labels),
        "bare JAX": harness.compiled(jax.grad(bare), jax.tree.leaves(model), x, labels),
    }
    harness.confirm("full batch", found["chainrax"].run(), found["bare JAX"].run())
    return found


def main() -> None:
    options, rows = harness.parse(__doc__), []
    for case, make in [
        ("transformer step, batch 1000", lambda: transformer(options.device)),
        ("784-600-200-10 gradient, batch 60000", full_batch),
    ]:
        if options.k in case:
            rows += harness.measure(case, make(), options.repeats)
    harness.report("training", options, rows)


if __name__ == "__main__":
    main()
