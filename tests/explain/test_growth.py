"""`explain` finds a gradient that vanishes or explodes, and is silent otherwise."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import chainrax as cr
from chainrax.layers import Chain, Dense

H, EYE = jnp.ones(2), jnp.eye(2)


def trends(f, *args, **options):
    report = cr.explain(f, *args, **options)
    assert not report.notes
    return [x for x in report.findings if x.kind in ("vanishing", "exploding")]


def rate(finding):
    return float(re.search(r"factor of (\S+)", finding.message)[1])


def looped(step, h, xs):
    ys = []
    for x in jnp.unstack(xs):  # Each index would be compiled on its own.
        h, y = step(h, x)
        ys.append(y)
    return h, jnp.stack(ys)


# A long scan is measured in one piece, and the others are replayed.
LOOPS = pytest.mark.parametrize(
    ("loop", "length"),
    [(looped, 30), (lax.scan, 30), (lax.scan, 130)],
    ids=["python", "scan", "long scan"],
)


@LOOPS
@pytest.mark.parametrize(("gain", "kind"), [(0.6, "vanishing"), (1.5, "exploding")])
def test_the_place_and_the_rate(loop, length, gain, kind):
    def loss(h, xs):
        return loop(lambda h, x: (gain * h + x, h), h, xs)[0].sum()

    (finding,) = trends(loss, H, jnp.zeros((length, 2)))
    unit = "layer" if loop is looped else "turn"
    assert (finding.kind, rate(finding)) == (kind, gain)
    assert f"From {unit} {length - 1} back to {unit} 0 " in finding.message
    assert "test_growth.py" in finding.message


@LOOPS
def test_a_loss_at_every_turn_cannot_vanish_but_can_explode(loop, length):
    def loss(gain, xs):
        return loop(lambda h, x: (gain * h + x,) * 2, H, xs)[1].sum()

    xs = jnp.zeros((length, 2))
    assert not trends(loss, 0.6, xs)
    (finding,) = trends(loss, 1.5, xs)
    assert finding.kind == "exploding"
    assert rate(finding) == pytest.approx(1.5, rel=0.05)


@LOOPS
def test_a_solver_may_forget_its_start(loop, length):
    def root(a, start):
        def step(x, _):
            return 0.75 * x + 0.25 * a / x, x

        return loop(step, start, jnp.zeros(length))[0].sum()

    assert not trends(lambda a: root(a, a), 2 * H)
    assert [x.kind for x in trends(root, 2 * H, 3 * H)] == ["vanishing"]


def test_the_turns_of_a_reversed_scan_keep_their_numbers():
    def loss(h, gains):
        return lax.scan(lambda h, g: (g * h, None), h, gains, reverse=True)[0].sum()

    (finding,) = trends(loss, H, jnp.ones(130).at[50:70].set(2), argnums=0)
    assert "From turn 50 back to turn 70 " in finding.message
    assert rate(finding) == 2


def test_growth_like_a_power_is_no_explosion():
    def fall(state):
        def step(s, _):
            return jnp.array([[1.0, 1, 0], [0, 1, 1], [0, 0, 1]]) @ s, None

        return lax.scan(step, state, length=1000)[0][0]

    report = cr.explain(fall, jnp.ones(3))
    assert report.gradients[0].norm > 1e5
    assert not report.findings


def test_layers_are_named_and_one_bad_layer_is_singled_out():
    def model(gains):
        return Chain(*(Dense(gain * EYE) for gain in gains))

    assert not trends(lambda m: m(H).sum(), model([0.9, 1.2] * 4))
    (finding,) = trends(lambda m: m(H).sum(), model([1, 1, 1, 1e-6, 1, 1, 1, 1]))
    assert re.search(r"layers\[2\].*layers\[3\].*1e-06 in that one", finding.message)


def test_layers_that_are_written_out():
    def loss(a, b, c, d):
        h = jnp.tanh(a @ H)
        h = jnp.tanh(b @ h)
        h = jnp.tanh(c @ h)
        return (d @ h).sum()

    (finding,) = trends(loss, *[EYE / 100] * 4)
    assert rate(finding) == 0.01


def test_weak_branches_and_repeats_side_by_side_do_not_count():
    def residual(weights):
        h = H
        for k, w in enumerate(weights):
            h = h + 10.0 ** (2 * k - 12) * (w @ h)
        return h.sum()

    def heads(weights):
        return sum(10.0**-k * (w @ H).sum() for k, w in enumerate(weights))

    assert not trends(residual, [EYE] * 7)
    assert not trends(heads, [EYE] * 7)
    assert not trends(lambda x: jnp.polyval(jnp.ones(9), x), 0.1)


def test_an_underflow_is_named():
    def loss(x):
        return 1e-9 * x.astype(jnp.float16).astype(jnp.float32)

    finding = cr.explain(loss, H).findings[0]
    assert "too small for float16" in finding.message


def test_dead_relus_are_folded_into_one_finding():
    def loss(x):
        for k in range(5):
            with jax.named_scope(f"block{k}"):
                x = x + jax.nn.relu(-x)
        return x.sum()

    (finding,) = cr.explain(loss, H).findings
    assert re.search("block0.*dead relu.*block1.*block3.* and 1 more", finding.message)
