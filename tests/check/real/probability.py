"""Reparameterised samplers, and NumPyro's distributions and transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.optimize
import scipy.special as sp
import scipy.stats
from jax import random

from tests.check.real.case import Draws, at, right, surrogate, wrong

draw = Draws(5)


def key():
    return random.key(7)


def noise(sampler, *shape):
    """The float32 draws of a sampler. Its float64 draws are other numbers."""
    return np.asarray(sampler(key(), shape), float)


def truncated_normal(low, high):
    a, b = sp.ndtr(low), sp.ndtr(high)
    return sp.ndtri(a + noise(random.uniform, 4) * (b - a))


def power_law_mass(alpha, low, high):
    """The integral of x**alpha, in a form that is smooth at alpha = -1."""
    span = np.log(high / low)
    return low ** (alpha + 1) * span * sp.exprel((alpha + 1) * span)


POWER_LAW = {
    "log_prob": lambda a, low, high, x: np.log(x**a / power_law_mass(a, low, high)),
    "cdf": lambda a, low, high, x: (
        power_law_mass(a, low, x) / power_law_mass(a, low, high)
    ),
    "icdf": lambda a, low, high, q: scipy.optimize.brentq(
        lambda x: POWER_LAW["cdf"](a, low, high, x) - q, low, high, xtol=1e-15
    ),
}


def method(family, name="log_prob"):
    """A method as a function of the distribution's parameters, and then its value."""
    return lambda *args: getattr(family(*args[:-1], validate_args=False), name)(
        args[-1]
    )


def power_law(truth, name, alpha, value):
    return truth(
        f"DoublyTruncatedPowerLaw.{name} with alpha = {alpha}",
        method(dist.DoublyTruncatedPowerLaw, name),
        *map(at, (alpha, 1.5, 6, value)),
        reference=POWER_LAW[name],
    )


CASES = [
    right(
        "normal draws of the argument's dtype",
        lambda mean, scale: mean + scale * random.normal(key(), (4,), scale.dtype),
        draw.normal(4),
        at(0.7),
        reference=lambda mean, scale: mean + scale * noise(random.normal, 4),
    ),
    right(
        "uniform draws",
        lambda low, high: random.uniform(key(), (4,), minval=low, maxval=high),
        at(-1),
        at(2),
        reference=lambda low, high: low + (high - low) * noise(random.uniform, 4),
    ),
    right(
        "truncated normal draws",
        lambda low, high: random.truncated_normal(key(), low, high, (4,)),
        at(-1),
        at(1.5),
        reference=truncated_normal,
    ),
    right(
        "multivariate normal draws",
        lambda mean, cov: random.multivariate_normal(key(), mean, cov),
        draw.normal(3),
        draw.positive_definite(3),
        reference=lambda mean, cov: (
            mean + np.linalg.cholesky((cov + cov.T) / 2) @ noise(random.normal, 3)
        ),
    ),
    right(
        "Gumbel softmax",
        lambda logits: jax.nn.softmax(2 * (logits + random.gumbel(key(), (5,)))),
        draw.normal(5),
        reference=lambda logits: sp.softmax(2 * (logits + noise(random.gumbel, 5))),
    ),
    right(
        "a dropout mask",
        lambda x: jnp.where(random.bernoulli(key(), 0.5, (8,)), 2 * jnp.sin(x), 0),
        draw.normal(8),
        reference=lambda x: (noise(random.uniform, 8) < 0.5) * 2 * np.sin(x),
    ),
    right(
        "NumPyro's log-normal draws",
        lambda mean, scale: dist.LogNormal(mean, scale).rsample(key(), (3,)),
        at(0.2),
        at(0.5),
        reference=lambda mean, scale: np.exp(mean + scale * noise(random.normal, 3)),
    ),
    # The rule holds the quantile fixed, and the rejection sampler does not.
    surrogate("gamma draws", lambda a: random.gamma(key(), a), at(0.4, 0.8), x64=True),
    right(
        "StudentT.log_prob",
        method(dist.StudentT),
        *map(at, (3, 0.5, 2)),
        draw.normal(3),
        reference=lambda df, loc, scale, x: scipy.stats.t.logpdf(x, df, loc, scale),
    ),
    right(
        "Gamma.cdf",
        method(dist.Gamma, "cdf"),
        *map(at, (2.5, 1.5, 1)),
        reference=lambda a, rate, x: sp.gammainc(a, rate * x),
    ),
    right(
        "Weibull.log_prob",
        method(dist.Weibull),
        *map(at, (2, 1, 0.7)),
        reference=lambda scale, k, x: scipy.stats.weibull_min.logpdf(x, k, 0, scale),
    ),
    right(
        "BernoulliLogits.log_prob",
        lambda logits: dist.BernoulliLogits(logits).log_prob(jnp.array([1, 0])),
        at(0.4, -2),
        reference=lambda logits: sp.log_expit(logits * at(1, -1)),
    ),
    wrong(
        "BernoulliLogits.log_prob at 0",
        lambda logits: dist.BernoulliLogits(logits).log_prob(jnp.array([1, 0])),
        at(0, -2),
        reference=lambda logits: sp.log_expit(logits * at(1, -1)),
    ),
    right("stick breaking", dist.transforms.StickBreakingTransform(), draw.normal(3)),
    right(
        "CorrCholeskyTransform", dist.transforms.CorrCholeskyTransform(), np.zeros(3)
    ),
    power_law(wrong, "log_prob", -2.3, 2),
    power_law(wrong, "log_prob", -1, 2),
    power_law(right, "cdf", -2.3, 2),
    power_law(wrong, "cdf", -1, 2),
    power_law(right, "icdf", -2.3, 0.4),
    power_law(wrong, "icdf", -1, 0.4),
]
