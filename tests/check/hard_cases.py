"""Pairs of rules, one right and one wrong, at points where differencing is hard.

The labels are model-labelled. Each builder takes `bad`, and returns the function, its
pullback and the arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from jax import lax

from tests.check.gradient_cases import REFERENCES, Case, _on_host, _rule

CASES = []
F16, BF16, F32, F64 = jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64


def newton(residual, x):
    """The root of an elementwise function, in a way that autodiff can follow."""

    def step(_, x):
        value, slope = jax.jvp(residual, (x,), (jnp.ones_like(x),))
        return x - value / slope

    return lax.fori_loop(0, 30, step, x)


# References for the functions that autodiff cannot follow, or not in float64.
STAND_INS = {
    "float32_on_host": lambda x: x * jnp.sin(x),
    "float32_inside_float64": jnp.exp,
    "gamma_on_host": lax.lgamma,
    "bisection": lambda a: newton(lambda x: x**3 + x - a, a),
    "brent_on_host": lambda a: newton(lambda w: w * jnp.exp(w) - a, a),
    "float32_carry": jnp.sqrt,
}


def pair(kind, where="args[0]", *, x64=False):
    def register(build):
        for bad in (False, True):
            with jax.enable_x64(x64):
                primal, pullback, _ = build(bad)
            name = build.__name__ + ("_wrong" if bad else "")

            def make_args(bad=bad):
                return build(bad)[2]()

            fn = _rule(primal, pullback)
            CASES.append(Case(name, fn, make_args, not bad, kind, where, x64))
            REFERENCES[name] = STAND_INS.get(build.__name__, primal)
        return build

    return register


def normal(*shape, dtype=F32, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def uniform(low, high, *shape, dtype=F32, seed=0):
    return jnp.asarray(np.random.default_rng(seed).uniform(low, high, shape), dtype)


def elementwise(name, kind, f, right, wrong, point, dtype=F32):
    def build(bad):
        slope = wrong if bad else right
        return (
            lambda x: f(x),
            lambda x, g: ((g * slope(x)).astype(x.dtype),),
            lambda: (jnp.asarray(point, dtype),),
        )

    build.__name__ = name
    pair(kind, x64=dtype == F64)(build)


def scaled(name, kind, f, slope, factor, point, dtype=F32):
    elementwise(name, kind, f, slope, lambda x: factor * slope(x), point, dtype)


UNITS, FLAT, SOLVER, TIES = "units", "saturated or stationary", "solver", "near-tie"
MIXED, SEVENTH, LARGE, OTHER = "mixed precision", "seventh digit", "large", "other"
sigmoid = jax.nn.sigmoid

scaled(
    "coulomb",
    UNITS,
    lambda r: 2.3e-28 / r,
    lambda r: -2.3e-28 / r / r,
    -1,
    [5e-11, 1e-10, 3e-10],
)
scaled(
    "orbit", UNITS, lambda r: -1.3e20 / r, lambda r: 1.3e20 / r / r, 2, [1.5e11, 7.8e11]
)
scaled(
    "arrhenius",
    UNITS,
    lambda t: 1e13 * jnp.exp(-9e3 / t),
    lambda t: 9e16 * jnp.exp(-9e3 / t) / t**2,
    1.002,
    [280.0, 310, 900],
)
scaled(
    "diode",
    UNITS,
    lambda v: 1e-12 * jnp.expm1(v / 0.026),
    lambda v: 1e-12 * jnp.exp(v / 0.026) / 0.026,
    0.026 / 0.0259,
    [0.0, 0.3, 0.7],
)
scaled(
    "decay_from_zero",
    UNITS,
    lambda t: jnp.exp(-t / 1e-9),
    lambda t: -1e9 * jnp.exp(-t / 1e-9),
    0.5,
    [0.0, 0.0],
)
scaled(
    "interference",
    UNITS,
    lambda d: jnp.cos(d * 1.2e7),
    lambda d: -1.2e7 * jnp.sin(d * 1.2e7),
    1.01,
    [1e-3, 2.5e-3],
    F64,
)
scaled(
    "timestamp",
    UNITS,
    lambda t: jnp.sin(t - 1.7e9),
    lambda t: jnp.cos(t - 1.7e9),
    1.001,
    [1.7e9 + 0.3, 1.7e9 + 2],
    F64,
)
scaled(
    "lorentz",
    UNITS,
    lambda v: lax.rsqrt(1 - (v / 3e8) ** 2),
    lambda v: v / 9e16 * (1 - (v / 3e8) ** 2) ** -1.5,
    2,
    [3e4, 2.9997e8],
)
scaled(
    "tiny_argument",
    UNITS,
    lambda x: jnp.exp(x + 1),
    lambda x: jnp.exp(x + 1),
    1.001,
    [1e-20, -3e-25],
)
scaled(
    "narrow_peak",
    UNITS,
    lambda x: jnp.exp(-(((x - 500) / 1e-2) ** 2)),
    lambda x: -2e4 * (x - 500) * jnp.exp(-(((x - 500) / 1e-2) ** 2)),
    0.5,
    [500.004, 499.99],
)

elementwise(
    "saturated_tanh",
    FLAT,
    jnp.tanh,
    lambda x: 1 - jnp.tanh(x) ** 2,
    lambda x: 1 - jnp.tanh(x),
    [12.0, -25, 40],
)
elementwise(
    "saturated_sigmoid",
    FLAT,
    sigmoid,
    lambda x: sigmoid(x) * (1 - sigmoid(x)),
    sigmoid,
    [30.0, 45, 80],
)
scaled(
    "sigmoid_tail",
    FLAT,
    sigmoid,
    lambda x: sigmoid(x) * sigmoid(-x),
    1.01,
    [-30.0, -50],
)
elementwise(
    "naive_softplus",
    FLAT,
    lambda x: jnp.log(1 + jnp.exp(x)),
    sigmoid,
    lambda x: sigmoid(-x),
    [-20.0, -33, -45],
)
elementwise(
    "minimum",
    FLAT,
    lambda x: (x - 1) ** 2,
    lambda x: 2 * (x - 1),
    lambda x: 2 * x - 1.99,
    [1.0, 1.0],
)
elementwise(
    "inflection",
    FLAT,
    lambda x: x**3,
    lambda x: 3 * x**2,
    lambda x: 3 * x**2 + 1e-4,
    [0.0, 0.0],
)
elementwise("crest", FLAT, jnp.sin, jnp.cos, jnp.sin, [np.pi / 2, -np.pi / 2])
elementwise(
    "dead_relu",
    FLAT,
    lambda x: jnp.maximum(x, 0),
    lambda x: jnp.where(x > 0, 1.0, 0),
    lambda x: jnp.where(x > 0, 1, 1e-3),
    [-1.0, -0.2],
)
elementwise(
    "rounding", FLAT, jnp.round, jnp.zeros_like, jnp.ones_like, [0.2, 3.7, -8.1]
)
scaled("one_minus_cosine", FLAT, lambda x: 1 - jnp.cos(x), jnp.sin, 2, [1e-5, -3e-4])
elementwise(
    "huber_joint",
    FLAT,
    lambda x: jnp.where(abs(x) < 1, x * x / 2, abs(x) - 0.5),
    lambda x: jnp.clip(x, -1, 1),
    lambda x: x,
    [1.0, -1.0, 1.5],
)
scaled(
    "erfc_tail",
    FLAT,
    lax.erfc,
    lambda x: -2 / np.pi**0.5 * jnp.exp(-x * x),
    0.5,
    [5.0, 8.0, -7.0],
)

elementwise(
    "abs_beside_zero",
    TIES,
    jnp.abs,
    jnp.sign,
    lambda x: jnp.where(x > -1e-6, 1.0, -1),
    [1e-8, -2e-7, 0.5],
)
elementwise(
    "clip_beside_bound",
    TIES,
    lambda x: jnp.clip(x, 0, 6),
    lambda x: jnp.where((x > 0) & (x < 6), 1.0, 0),
    lambda x: jnp.where(x > 0, 1.0, 0),
    [5.999999, 6.000001],
)
elementwise(
    "wrap_beside_jump",
    TIES,
    lambda x: x % 1,
    jnp.ones_like,
    lambda x: jnp.where(x < 2, 1.0, 0),
    [0.99999, 2.00001],
)
elementwise(
    "soft_threshold",
    TIES,
    lambda x: jnp.sign(x) * jnp.maximum(abs(x) - 1e-6, 0),
    lambda x: jnp.where(abs(x) > 1e-6, 1.0, 0),
    jnp.ones_like,
    [5e-7, -2e-6, 0.3],
)
scaled(
    "arccos_at_the_edge",
    TIES,
    jnp.arccos,
    lambda x: -lax.rsqrt((1 - x) * (1 + x)),
    1.01,
    [0.9999999, -0.99999],
)

for _dtype, _factor in [(F16, 1.05), (BF16, 1.1)]:
    _name = jnp.dtype(_dtype).name
    scaled(
        f"sine_in_{_name}", MIXED, jnp.sin, jnp.cos, _factor, [0.3, 1.1, -2.5], _dtype
    )
    scaled(
        f"{_name}_inside",
        MIXED,
        lambda x, t=_dtype: jnp.tanh(x.astype(t)).astype(x.dtype),
        lambda x, t=_dtype: (1 - jnp.tanh(x.astype(t)) ** 2).astype(x.dtype),
        _factor,
        [0.3, -1.1, 2.0],
    )
scaled(
    "float32_inside_float64",
    MIXED,
    lambda x: jnp.exp(x.astype(F32)).astype(F64),
    jnp.exp,
    1.001,
    [0.3, -2.0],
    F64,
)
scaled(
    "float32_constant",
    MIXED,
    lambda x: lax.mul(x * x, np.float32([0.1, 0.7])),
    lambda x: 2 * lax.mul(x, np.float32([0.1, 0.7])),
    1.001,
    [0.4, -2.0],
)
scaled(
    "float32_on_host",
    MIXED,
    lambda x: x * _on_host(lambda a: np.sin(a.astype("f4")), x),
    lambda x: jnp.sin(x) + x * jnp.cos(x),
    1.01,
    [0.4, 1.3],
)

elementwise(
    "short_pi",
    SEVENTH,
    lambda x: jnp.sin(np.pi * x),
    lambda x: np.pi * jnp.cos(np.pi * x),
    lambda x: 3.141593 * jnp.cos(np.pi * x),
    [0.1, 0.8],
    F64,
)
elementwise(
    "short_log_two",
    SEVENTH,
    jnp.exp2,
    lambda x: np.log(2) * jnp.exp2(x),
    lambda x: 0.693147 * jnp.exp2(x),
    [-3.0, 0.0, 9.0],
    F64,
)
elementwise(
    "stray_epsilon",
    SEVENTH,
    jnp.sqrt,
    lambda x: 0.5 / jnp.sqrt(x),
    lambda x: 0.5 / jnp.sqrt(x + 1e-6),
    [0.7, 2.0],
    F64,
)
elementwise(
    "cut_series",
    SEVENTH,
    jnp.sinh,
    jnp.cosh,
    lambda x: 1 + x**2 / 2 + x**4 / 24,
    [0.2, -0.25],
    F64,
)
scaled(
    "gamma_on_host",
    SEVENTH,
    lambda x: _on_host(scipy.special.gammaln, x),
    lambda x: _on_host(scipy.special.digamma, x),
    1 + 5e-7,
    [2.5, 7.0],
    F64,
)
scaled(
    "many_doubles",
    SEVENTH,
    jnp.tanh,
    lambda x: jnp.cosh(x) ** -2,
    1 + 3e-7,
    np.linspace(-2, 2, 5000),
    F64,
)

_WIDE = np.random.default_rng(1).standard_normal(100_000)
elementwise(
    "one_in_many",
    LARGE,
    jnp.sin,
    jnp.cos,
    lambda x: jnp.cos(x).at[77_777].multiply(1.05),
    _WIDE,
)
elementwise(
    "many_relus",
    LARGE,
    lambda x: jnp.maximum(x, 0),
    lambda x: jnp.where(x > 0, 1.0, 0),
    lambda x: jnp.where(x > 1e-3, 1.0, 0),
    _WIDE,
)
elementwise(
    "many_decades",
    LARGE,
    jnp.log,
    lambda x: 1 / x,
    lambda x: 1 / (x + 1e-12),
    np.logspace(-12, 6, 400),
)
elementwise(
    "mostly_zeros",
    LARGE,
    jnp.expm1,
    jnp.exp,
    lambda x: jnp.exp(x) * (x != 0),
    np.maximum(_WIDE[:3000] - 2, 0),
)


def iterate(step, start, tolerance):
    def unfinished(state):
        return jnp.max(jnp.abs(state[0] - state[1])) > tolerance

    first = step(start), start
    return lax.while_loop(unfinished, lambda s: (step(s[0]), s[0]), first)[0]


@pair(SOLVER)
def fixed_point(bad):
    def solve(a):
        return iterate(lambda z: jnp.cos(a * z), jnp.ones_like(a), 1e-6)

    def pullback(a, g):
        z = solve(a)
        return (-g * z * jnp.sin(a * z) / (1 if bad else 1 + a * jnp.sin(a * z)),)

    return solve, pullback, lambda: (uniform(0.5, 1.1, 4),)


@pair(SOLVER)
def bisection(bad):
    def solve(a):
        def halve(_, ends):
            middle = (ends[0] + ends[1]) / 2
            low = middle**3 + middle < a
            return jnp.where(low, middle, ends[0]), jnp.where(low, ends[1], middle)

        return lax.fori_loop(0, 24, halve, (0 * a, 0 * a + 4))[0]

    def pullback(a, g):
        return (g / (3 * solve(a) ** 2 + (0.9 if bad else 1)),)

    return solve, pullback, lambda: (uniform(1, 9, 3),)


@pair(SOLVER, "args[1]")
def conjugate_gradients(bad):
    def solve(d, b):
        return jax.scipy.sparse.linalg.cg(
            lambda v: d * v + 0.1 * jnp.sum(v), b, tol=1e-6
        )[0]

    def pullback(d, b, g):
        return -solve(d, g) * solve(d, b), g / d if bad else solve(d, g)

    return solve, pullback, lambda: (uniform(1, 9, 20), normal(20))


@pair(SOLVER)
def equilibrium_layer(bad):
    def solve(w, x):
        return iterate(lambda z: jnp.tanh(w @ z + x), 0 * x, 1e-5)

    def pullback(w, x, g):
        z = solve(w, x)
        u = (1 - z**2) * iterate(lambda u: g + w.T @ ((1 - z**2) * u), g, 1e-5)
        return jnp.outer(z, u) if bad else jnp.outer(u, z), u

    return solve, pullback, lambda: (normal(8, 8) / 5, normal(8, seed=1))


@pair(SOLVER, x64=True)
def brent_on_host(bad):
    @np.vectorize
    def root(a):
        return scipy.optimize.brentq(lambda w: w * np.exp(w) - a, 0, 9)

    def pullback(a, g):
        w = _on_host(root, a)
        return (g * jnp.exp(-w) / (w + (1.0001 if bad else 1)),)

    return lambda a: _on_host(root, a), pullback, lambda: (jnp.array([0.2, 3.0]),)


@pair(SOLVER)
def float32_carry(bad):
    def solve(a):
        return iterate(lambda r: (r + a.astype(F32) / r) / 2, jnp.ones(3, F32), 1e-6)

    def pullback(a, g):
        return ((0.51 if bad else 0.5) * g / solve(a),)

    return solve, pullback, lambda: (uniform(1, 9, 3),)


@pair(TIES)
def max_pool_near_tie(bad):
    def pullback(x, g):
        winners = x >= x.max(1, keepdims=True) - (1e-5 if bad else 0)
        return (jnp.where(winners, g[:, None], 0),)

    point = [[1.0, 1.000001, 0.2], [-3.0, -3.000002, -4.0]]
    return lambda x: x.max(1), pullback, lambda: (jnp.array(point),)


@pair(TIES)
def sort_many(bad):
    def pullback(x, g):
        order = jnp.argsort(x)
        return (g[order] if bad else jnp.zeros_like(x).at[order].set(g),)

    return lambda x: jnp.sort(x), pullback, lambda: (normal(500),)


@pair(TIES, x64=True)
def close_eigenvalues(bad):
    def values(a):
        return jnp.linalg.eigvalsh(a + a.T)

    def pullback(a, g):
        v = jnp.linalg.eigh(a + a.T)[1]
        return (2 * v @ jnp.diag(g[::-1] if bad else g) @ v.T,)

    return values, pullback, lambda: (jnp.eye(3) + 1e-4 * normal(3, 3, dtype=F64),)


@pair(MIXED, "args[1]")
def bfloat16_matmul(bad):
    def product(a, b):
        return jnp.matmul(a.astype(BF16), b.astype(BF16), preferred_element_type=F32)

    def pullback(a, b, g):
        return product(g, b.T), product(a if bad else a.T, g)

    return product, pullback, lambda: (normal(12, 12), normal(12, 5, seed=1))


@pair(MIXED, "args[1]")
def half_weights_single_data(bad):
    def pullback(x, w, g):
        dw = (g * x).mean(0) if bad else (g * x).sum(0)
        return g * w.astype(x.dtype)[None], dw.astype(w.dtype)

    def primal(x, w):
        return x * w.astype(x.dtype)[None]

    return primal, pullback, lambda: (normal(4, 3), normal(3, dtype=F16))


@pair(FLAT)
def confident_cross_entropy(bad):
    def pullback(z, g):
        return (g * (jax.nn.softmax(z) - jnp.eye(3, dtype=z.dtype)[int(bad)]),)

    return (
        lambda z: jax.nn.logsumexp(z) - z[0],
        pullback,
        lambda: (jnp.array([25.0, 1.0, -4.0]),),
    )


@pair(FLAT)
def least_squares_optimum(bad):
    def pullback(w, g):
        return (2 * g * (w if bad else w - normal(200).astype(w.dtype)),)

    def loss(w):
        return jnp.sum((w - normal(200).astype(w.dtype)) ** 2)

    return loss, pullback, lambda: (normal(200),)


@pair(OTHER)
def layer_norm(bad):
    def primal(x):
        return (x - x.mean()) / x.std()

    def pullback(x, g):
        y = primal(x)
        return ((g - (0 if bad else g.mean()) - y * (g * y).mean()) / x.std(),)

    return primal, pullback, lambda: (1000 + normal(64),)


@pair(OTHER)
def masked_softmax(bad):
    def pullback(x, g):
        p = jax.nn.softmax(x)
        return (p * (g - (g.mean() if bad else g @ p)),)

    point = [0.3, -np.inf, 1.2, -1e9]
    return lambda x: jax.nn.softmax(x), pullback, lambda: (jnp.array(point),)


@pair(OTHER)
def fourier_transform(bad):
    def pullback(z, g):
        return (jnp.fft.fft(g.conj()).conj() if bad else jnp.fft.fft(g),)

    return (
        lambda z: jnp.fft.fft(z),
        pullback,
        lambda: (lax.complex(normal(64), normal(64, seed=1)),),
    )


@pair(UNITS)
def outputs_of_two_scales(bad):
    def pullback(x, g):
        return (1e4 * g[0] * jnp.cos(x) + (1e-3 if bad else 2e-3) * g[1] * x,)

    return lambda x: (1e4 * jnp.sin(x), 1e-3 * x * x), pullback, lambda: (normal(5),)


@pair(LARGE)
def one_in_a_sum(bad):
    def pullback(x, g):
        return ((g * jnp.tanh(x)).at[31_337].multiply(0.9 if bad else 1),)

    return lambda x: jnp.log(jnp.cosh(x)).sum(), pullback, lambda: (normal(100_000),)


@pair(OTHER)
def log_determinant(bad):
    def pullback(a, g):
        return (g * (jnp.linalg.inv(a) if bad else jnp.linalg.inv(a).T),)

    return lambda a: jnp.linalg.slogdet(a)[1], pullback, lambda: (normal(9, 9),)
