"""Fused kernels that read and write half precision, and compute in float32.

The labels are model-labelled. Each kernel's arithmetic is written once, for NumPy and
JAX alike, and is run in three ways that the checker can open less and less.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from tests.check.gradient_cases import Case, _rule


def in_pallas(f, shapes, *arrays):
    def kernel(*refs):
        results = f(jnp, *(x[...].astype(jnp.float32) for x in refs[: len(arrays)]))
        for out, result in zip(refs[len(arrays) :], results, strict=True):
            out[...] = result.astype(out.dtype)

    types = [jax.ShapeDtypeStruct(shape, arrays[0].dtype) for shape in shapes]
    return pl.pallas_call(kernel, types, interpret=True)(*arrays)


def on_host(f, shapes, *arrays):
    """A callback that follows the dtype at which it is traced."""
    dtype = arrays[0].dtype

    def callback(*arrays):
        results = f(np, *(np.asarray(x, np.float32) for x in arrays))
        return [np.asarray(y).astype(dtype) for y in results]

    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return jax.pure_callback(callback, types, *arrays, vmap_method="sequential")


def compiled(f, shapes, *arrays):
    """Like a kernel behind the FFI, it takes half precision and nothing else."""
    if arrays[0].dtype.itemsize != 2:
        raise TypeError("This kernel is built for half precision.")
    return on_host(f, shapes, *arrays)


class Kernel(NamedTuple):
    """Both passes take `np` or `jnp` first. The backward one takes `dy` last."""

    forward: Callable
    backward: Callable
    shapes: list[tuple[int, ...]]

    def plain(self, *arrays):
        return self.forward(jnp, *(x.astype(jnp.float32) for x in arrays))

    def args(self, dtype, seed=0):
        rng = np.random.default_rng(seed)
        return [jnp.asarray(rng.standard_normal(x), dtype) for x in self.shapes]

    def rule(self, run, factor=1.0):
        """The kernel with its rule, whose last gradient is `factor` times the truth."""

        def forward(*arrays):
            shape = jax.eval_shape(self.plain, *arrays).shape
            return run(lambda *x: [self.forward(*x)], [shape], *arrays)[0]

        def backward(*operands):
            *others, last = self.backward(*operands)
            return [*others, factor * last]

        return _rule(forward, lambda *x: tuple(run(backward, self.shapes, *x)))


def mean(x):
    return x.mean(-1, keepdims=True)


def inverse_rms(x):
    return (mean(x * x) + 1e-6) ** -0.5


def rms_norm(xp, x):
    return x * inverse_rms(x)


def rms_norm_backward(xp, x, dy):
    y = rms_norm(xp, x)
    return [inverse_rms(x) * (dy - y * mean(y * dy))]


def layer_norm(xp, x, weight):
    return rms_norm(xp, x - mean(x)) * weight


def layer_norm_backward(xp, x, weight, dy):
    (dx,) = rms_norm_backward(xp, x - mean(x), dy * weight)
    return [dx - mean(dx), (dy * rms_norm(xp, x - mean(x))).sum(0, keepdims=True)]


def softmax(xp, x):
    e = xp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def softmax_backward(xp, x, dy):
    y = softmax(xp, x)
    return [y * (dy - (y * dy).sum(-1, keepdims=True))]


def swiglu(xp, x, gate):
    return x * gate / (1 + xp.exp(-gate))


def swiglu_backward(xp, x, gate, dy):
    s = 1 / (1 + xp.exp(-gate))
    return [dy * gate * s, dy * x * s * (1 + gate * (1 - s))]


def reglu(xp, x, gate):
    return x * xp.maximum(gate, 0)


def reglu_backward(xp, x, gate, dy):
    return [dy * xp.maximum(gate, 0), dy * x * (gate > 0)]


def is_target(xp, x):
    return xp.arange(x.shape[1])[None] == xp.arange(x.shape[0])[:, None]


def cross_entropy(xp, x):
    return -(xp.log(softmax(xp, x)) * is_target(xp, x)).sum(keepdims=True) / len(x)


def cross_entropy_backward(xp, x, dy):
    return [dy * (softmax(xp, x) - is_target(xp, x)) / len(x)]


def causal_weights(xp, q, k):
    is_seen = xp.arange(len(q))[:, None] >= xp.arange(len(k))[None]
    return softmax(xp, xp.where(is_seen, q @ k.T / q.shape[1] ** 0.5, -1e30))


def attention(xp, v, q, k):
    return causal_weights(xp, q, k) @ v


def attention_backward(xp, v, q, k, dy):
    p, dp = causal_weights(xp, q, k), dy @ v.T
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) / q.shape[1] ** 0.5
    return [p.T @ dy, ds @ k, ds.T @ q]


KERNELS = {
    "rms_norm": Kernel(rms_norm, rms_norm_backward, [(4, 8)]),
    "layer_norm": Kernel(layer_norm, layer_norm_backward, [(8, 128), (1, 128)]),
    "softmax": Kernel(softmax, softmax_backward, [(4, 32)]),
    "swiglu": Kernel(swiglu, swiglu_backward, [(4, 16)] * 2),
    "reglu": Kernel(reglu, reglu_backward, [(4, 16)] * 2),
    "cross_entropy": Kernel(cross_entropy, cross_entropy_backward, [(8, 64)]),
    "attention": Kernel(attention, attention_backward, [(16, 8)] * 3),
}
CASES = [
    Case(
        f"{name}-{run.__name__}-{dtype.__name__}-{factor}",
        kernel.rule(run, factor),
        lambda kernel=kernel, dtype=dtype: kernel.args(dtype),
        factor == 1,
        "kernel",
        f"args[{len(kernel.shapes) - 1}]",
    )
    for (name, kernel), run, dtype, factor in itertools.product(
        KERNELS.items(),
        [in_pallas, on_host, compiled],
        [jnp.bfloat16, jnp.float16],
        [1, 1.02],
    )
]
