"""Optax's losses, projections and updates."""

import jax.numpy as jnp
import numpy as np
import optax
import scipy.special as sp
from optax import losses, projections

from tests.check.real.case import Draws, at, kink, right

draw = Draws(6)
LABELS = np.array([2, 0, 1])


def cross_entropy(logits, labels):
    return -(labels * sp.log_softmax(logits, axis=-1)).sum(-1)


def ctc(logits):
    labels = jnp.array([[1, 2]])
    return losses.ctc_loss(logits, jnp.zeros((1, 5)), labels, jnp.zeros((1, 2)))


def one_step(optimizer):
    return lambda p, g: optimizer.update(g, optimizer.init(p), p)[0]


CASES = [
    right(
        "softmax_cross_entropy",
        losses.softmax_cross_entropy,
        draw.normal(3, 4),
        np.eye(4)[LABELS],
        reference=cross_entropy,
    ),
    right(
        "cross entropy with integer labels",
        losses.softmax_cross_entropy_with_integer_labels,
        8 * draw.normal(3, 4),
        LABELS,
        reference=lambda logits, labels: cross_entropy(logits, np.eye(4)[labels]),
    ),
    right(
        "safe_softmax_cross_entropy with labels of 0",
        losses.safe_softmax_cross_entropy,
        draw.normal(3, 4),
        np.eye(4)[LABELS],
        reference=cross_entropy,
    ),
    right(
        "sigmoid_binary_cross_entropy at 0",
        losses.sigmoid_binary_cross_entropy,
        at(0, -3, 20),
        at(1, 0, 0.5),
        reference=lambda x, y: np.logaddexp(0, x) - x * y,
    ),
    right("sigmoid_focal_loss", losses.sigmoid_focal_loss, at(0, -2), at(0.9, 0.2)),
    right(
        "huber_loss at its joins",
        losses.huber_loss,
        at(0, 1, -3),
        reference=lambda x: sp.huber(1, x),
    ),
    right(
        "log_cosh", losses.log_cosh, at(0, 2), reference=lambda x: np.log(np.cosh(x))
    ),
    kink("hinge_loss on the margin", losses.hinge_loss, at(1, 0.3), np.array([1, -1])),
    right("cosine_similarity", losses.cosine_similarity, *draw.normal(2, 2, 3)),
    right(
        "kl_divergence",
        losses.kl_divergence,
        np.log(at(0.2, 0.3, 0.5)),
        at(0.6, 0.3, 0.1),
        reference=lambda log_q, p: sp.rel_entr(p, np.exp(log_q)).sum(),
    ),
    right("ctc_loss", ctc, draw.normal(1, 5, 3)),
    right("ntxent", losses.ntxent, draw.normal(4, 3), np.array([0, 0, 1, 1])),
    right("sparsemax", losses.multiclass_sparsemax_loss, draw.normal(3, 4), LABELS),
    right("safe_norm at 0", lambda x: optax.safe_norm(x, 0.1) + x[0], np.zeros(3)),
    right("projection_simplex", projections.projection_simplex, at(0.5, -1, 0.8, 0.3)),
    right("projection_l2_ball", projections.projection_l2_ball, at(1, -2, 0.5)),
    right("projection_l2_ball at 0", projections.projection_l2_ball, np.zeros(3)),
    right("a step of Adam", one_step(optax.adam(0.1, eps=0.1)), *draw.normal(2, 3)),
    right(
        "clip_by_global_norm at 0",
        one_step(optax.clip_by_global_norm(1.0)),
        draw.normal(3),
        np.zeros(3),
    ),
]
