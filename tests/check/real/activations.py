"""`jax.nn` and `jax.numpy`, at ordinary points and where they have special cases."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special as sp
from jax import nn

from tests.check.real.case import Draws, at, kink, right, wrong

draw = Draws(1)
MASK = np.array([True, False, True, True])
AROUND_ZERO = at(-1.5, 0, 0.7)


def softplus(x):
    return np.logaddexp(x, 0)


def attend(q, k, v):
    return nn.dot_product_attention(q, k, v, is_causal=True)


def attend_in_numpy(q, k, v, is_causal=True):
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    if is_causal:
        scores = np.where(np.tri(len(q)), scores, -np.inf)
    weights = sp.softmax(scores, axis=-1)
    return np.einsum("hqk,khd->qhd", weights, v)


def series_below_a_cut(x):
    """How libraries write (1 - cos x) / x**2: the cut depends on the dtype."""
    is_small = abs(x) < jnp.finfo(x.dtype).eps ** (1 / 6)
    safe = jnp.where(is_small, 1, x)
    return jnp.where(is_small, 0.5 - x**2 / 24, 2 * (jnp.sin(safe / 2) / safe) ** 2)


def with_preset(preset):
    def layer(x, w):
        with jax.default_matmul_precision(preset):
            return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0]

    return layer


CASES = [
    right("relu", nn.relu, at(-1, 1e-3, 2), reference=lambda x: np.maximum(x, 0)),
    kink("relu at 0", nn.relu, AROUND_ZERO),
    kink("relu6 at 6", nn.relu6, at(1, 6)),
    kink("leaky_relu at 0", nn.leaky_relu, AROUND_ZERO),
    kink("max at a tie", jnp.max, at(1, 2, 2)),
    kink("norm at 0", lambda x: jnp.linalg.norm(x, 1), at(0, 1)),
    right("elu at 0", nn.elu, AROUND_ZERO),
    right("celu at 0", nn.celu, AROUND_ZERO),
    right("soft_sign at 0", nn.soft_sign, AROUND_ZERO),
    right("sparse_plus at its joins", nn.sparse_plus, at(-1, 0, 1)),
    right("softplus", nn.softplus, at(-30, 0, 1, 40), reference=softplus),
    right("sigmoid", nn.sigmoid, at(-20, 0, 3), reference=sp.expit),
    right("log_sigmoid", nn.log_sigmoid, at(-50, 0, 9), reference=sp.log_expit),
    right(
        "mish", nn.mish, draw.normal(5), reference=lambda x: x * np.tanh(softplus(x))
    ),
    right(
        "gelu",
        lambda x: nn.gelu(x, approximate=False),
        draw.normal(5),
        reference=lambda x: x * sp.ndtr(x),
    ),
    right("log1mexp", nn.log1mexp, at(0.01, np.log(2), 8)),
    right("softmax", nn.softmax, 5 * draw.normal(6), reference=sp.softmax),
    right("softmax at a tie", nn.softmax, np.zeros(4), reference=sp.softmax),
    right("softmax with a mask", lambda x: nn.softmax(x, where=MASK), draw.normal(4)),
    right("log_softmax far out", nn.log_softmax, 100 + draw.normal(5)),
    right(
        "softmax of a shift, whose gradient is zero",
        lambda x, shift: nn.softmax(x + shift),
        draw.normal(5),
        at(0.3),
    ),
    right(
        "standardize after a bias, whose gradient is zero",
        lambda x, bias: nn.standardize(x + bias, axis=0),
        draw.normal(5, 3),
        np.zeros(3),
    ),
    right(
        "causal attention",
        attend,
        *draw.normal(3, 4, 2, 3),
        reference=attend_in_numpy,
    ),
    right(
        "logsumexp with weights",
        lambda a, b: nn.logsumexp(a, b=b),
        draw.normal(3),
        at(0.5, 1, 2),
        reference=lambda a, b: sp.logsumexp(a, b=b),
    ),
    wrong(
        "logsumexp with a weight of 0",
        lambda a, b: nn.logsumexp(a, b=b),
        draw.normal(3),
        at(0, 1, 2),
        reference=lambda a, b: np.log(b @ np.exp(a)),
    ),
    right("sinc at 0", jnp.sinc, at(0, 0.3, 1), reference=np.sinc),
    right("prod with a 0", jnp.prod, at(2, 0, 3), reference=np.prod),
    right("cumprod with a 0", jnp.cumprod, at(2, 0, 3, 1), reference=np.cumprod),
    right("hypot on an axis", jnp.hypot, at(0, 3), at(2, 3), reference=np.hypot),
    right("power of 1", jnp.power, at(1, 2, 2), at(2.5, 0, 1), reference=np.power),
    right("logaddexp at a tie", jnp.logaddexp, at(1.0), at(1.0)),
    right("complex tanh", jnp.tanh, draw.complex(3) / 2, reference=np.tanh),
    right("power spectrum", lambda x: abs(jnp.fft.rfft(x)) ** 2, draw.normal(8)),
    right("sort", jnp.sort, draw.normal(6), reference=np.sort),
    wrong(
        "ldexp at 0",
        lambda x: jnp.ldexp(x, 3),
        at(0, 1.5),
        reference=lambda x: 8 * x,
    ),
    wrong(
        "squared norm at 0",
        lambda x: jnp.linalg.norm(x) ** 2 + x.sum(),
        np.zeros(3),
        reference=lambda x: x @ x + x.sum(),
    ),
    right(
        "a series below a cut that depends on the dtype",
        series_below_a_cut,
        at(0, 0.02, 1),
        reference=lambda x: np.sinc(x / (2 * np.pi)) ** 2 / 2,
    ),
    right(
        "a floor that depends on the dtype",
        lambda x: jnp.log(x + jnp.finfo(x.dtype).eps ** 0.5),
        at(1e-3, 0.5),
        reference=lambda x: np.log(x + 2**-11.5),
    ),
    right(
        "a matmul preset inside a scan",
        with_preset("F32_F32_F32"),
        draw.normal(2, 4),
        draw.normal(4, 4) / 2,
        reference=lambda x, w: np.tanh(np.tanh(x @ w) @ w),
    ),
]
