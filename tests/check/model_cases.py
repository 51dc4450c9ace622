"""Pairs of rules from models and simulations. The labels are model-labelled.

The right rule is autodiff in disguise. The wrong one has a fault planted in one leaf.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.check.gradient_cases import REFERENCES, Case, _rule
from tests.check.hard_cases import BF16, F16, F32, F64, normal, uniform

CASES = []


def planted(name, f, make_args, *, factor=1.002, leaf=0, x64=False):
    for bad in (False, True):

        def pullback(*args, bad=bad):
            parts = list(jax.vjp(f, *args[:-1])[1](args[-1]))
            parts[leaf] = parts[leaf] * (factor if bad else 1)
            return tuple(parts)

        fn = _rule(lambda *args: f(*args), pullback)
        REFERENCES[name + "_wrong" * bad] = f
        CASES.append(
            Case(
                name + "_wrong" * bad,
                fn,
                make_args,
                not bad,
                "model",
                f"args[{leaf}]",
                x64,
            )
        )


def attention(q, k):
    return jax.nn.softmax(q @ k.T) @ k


def pendulum(state, length):
    def step(s, _):
        speed = s[1] - 0.01 * 9.81 / length * jnp.sin(s[0])
        return jnp.stack([s[0] + 0.01 * speed, speed]), None

    return lax.scan(step, state, length=500)[0]


def logistic_map(x):
    return lax.fori_loop(0, 20, lambda _, x: 3.9 * x * (1 - x), x)


def half_scan(x):
    def step(total, item):
        return jnp.tanh(total + item.astype(BF16)), None

    return lax.scan(step, jnp.zeros((), BF16), x)[0].astype(x.dtype)


def lennard_jones(x):
    gaps = x[:, None] - x[None]
    r2 = (gaps**2).sum(-1)[np.triu_indices(len(x), 1)]
    return 6.6e-21 * jnp.sum((1.2e-19 / r2) ** 6 - (1.2e-19 / r2) ** 3)


def relu_network(w, x):
    return jax.nn.relu(jax.nn.relu(x @ w) @ w).mean()


def sinkhorn(cost):
    def step(_, p):
        p = p / p.sum(0, keepdims=True)
        return p / p.sum(1, keepdims=True)

    return lax.fori_loop(0, 30, step, jnp.exp(-cost / 0.1))


planted(
    "sharp_attention",
    attention,
    lambda: (9 * normal(6, 4), normal(9, 4, seed=1)),
    leaf=1,
)
planted(
    "half_attention",
    attention,
    lambda: (normal(6, 4, dtype=BF16), normal(9, 4, dtype=BF16, seed=1)),
    factor=1.1,
)
planted("pendulum", pendulum, lambda: (jnp.array([3.0, 0.0]), jnp.array(0.5)), leaf=1)
planted("chaos", logistic_map, lambda: (uniform(0.1, 0.9, 3),))
planted("half_scan", half_scan, lambda: (normal(3) / 3,), factor=2)
planted(
    "lennard_jones",
    lennard_jones,
    lambda: (5e-10 * normal(20, 3, dtype=F64),),
    x64=True,
)
planted(
    "relu_network",
    relu_network,
    lambda: (normal(200, 200) / 14, normal(64, 200, seed=1)),
)
planted("sinkhorn", sinkhorn, lambda: (uniform(0, 1, 8, 8),))
planted("cholesky", lambda a: jnp.linalg.cholesky(a @ a.T), lambda: (normal(6, 6),))
planted(
    "singular_values",
    lambda a: jnp.linalg.svd(a, compute_uv=False),
    lambda: (normal(9, 7),),
)
planted(
    "matrix_exponential",
    jax.scipy.linalg.expm,
    lambda: (normal(4, 4, dtype=F64),),
    factor=1 + 4e-7,
    x64=True,
)
planted(
    "hilbert",
    jnp.linalg.inv,
    lambda: (jnp.asarray(1 / (np.indices((5, 5)).sum(0) + 1), F64),),
    x64=True,
)
planted("median", jnp.median, lambda: (normal(1001),))
planted("top_three", lambda x: lax.top_k(x, 3)[0], lambda: (1 + 1e-5 * normal(8),))
planted("running_product", jnp.cumprod, lambda: (uniform(0.1, 3, 80).at[60].set(0),))
planted("offset_variance", jnp.var, lambda: (1e5 + normal(100),))
planted(
    "naive_variance",
    lambda x: (x**2).mean() - x.mean() ** 2,
    lambda: (1e4 + normal(10),),
)
planted("tiny_norm", lambda x: x / jnp.linalg.norm(x), lambda: (1e-15 * normal(5),))
planted("big_constant", lambda x: 1e7 + jnp.sin(x).sum(), lambda: (normal(4),))
planted(
    "big_constant_in_doubles",
    lambda x: 1e3 + jnp.sin(x).sum(),
    lambda: (normal(4, dtype=F64),),
    factor=1 + 5e-7,
    x64=True,
)
planted(
    "half_softmax",
    jax.nn.log_softmax,
    lambda: (4 * normal(100, dtype=F16),),
    factor=1.02,
)
planted(
    "float32_fft",
    lambda x: jnp.abs(jnp.fft.rfft(x.astype(F32))),
    lambda: (normal(128),),
    factor=1.01,
)
planted(
    "probabilities",
    lambda p: -(p * jnp.log(p) + (1 - p) * jnp.log1p(-p)).sum(),
    lambda: (jax.nn.sigmoid(5 * normal(300)),),
)
planted(
    "zero_bias",
    lambda b, x: jnp.tanh(x + b[None]),
    lambda: (jnp.zeros(100), normal(3, 100)),
)
planted("angle", jnp.angle, lambda: (jnp.array([-1 + 1e-4j, 2 - 1j]),))
planted(
    "table_lookup",
    lambda x: jnp.interp(x, jnp.arange(99.0), normal(99).astype(x.dtype)),
    lambda: (uniform(0, 98, 400),),
)
planted("unused_argument", lambda x, y: x**2, lambda: (normal(3), normal(200)))
planted(
    "many_outputs", lambda x: [jnp.sin(k * x) for k in range(12)], lambda: (normal(2),)
)
planted(
    "fifth_power_at_zero",
    lambda x, y: x**5 + y,
    lambda: (jnp.zeros(60), normal(60)),
    leaf=1,
)
planted(
    "all_saturated",
    lambda x, y: jnp.tanh(x) * y,
    lambda: (30 + normal(200), normal(200)),
    leaf=1,
)
