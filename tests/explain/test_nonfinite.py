"""`explain` names the NaN or infinity that matters. A comment marks each line."""

import functools
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import chainrax as cr

pytestmark = pytest.mark.usefixtures("standard_promotion")
SOURCE = Path(__file__).read_text().splitlines()
FORWARD = "The forward pass gets its first NaN from"
BACKWARD = "The first NaN of the backward pass comes from"


def line(marker):
    (number,) = (n for n, text in enumerate(SOURCE, 1) if text.endswith(f"# {marker}"))
    return f"test_nonfinite.py:{number} "


def finding(f, *args):
    """The one finding about a NaN or an infinity."""
    findings = cr.explain(f, *args).findings
    (message,) = (x.message for x in findings if x.kind == "nonfinite")
    return message


def assert_says(message, *parts):
    assert re.search(".*".join(map(re.escape, parts)), message), message


def normalise(h):
    return h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 1e-6)  # norm


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": jax.vmap,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "map": lambda f: functools.partial(lax.map, f),
    "fori_loop": lambda f: lambda x: lax.fori_loop(0, 1, lambda _, c: f(c), x),
    "cond": lambda f: lambda x: lax.cond(x.sum() > 0, f, lambda x: jnp.log(-x), x),
    "switch": lambda f: lambda x: lax.switch(2, [jnp.log, jnp.sqrt, f], x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_line_is_found_inside(wrap):
    message = finding(wrap(normalise), jnp.array([[1.0, 2], [0, 0]]))
    assert_says(message, f"{BACKWARD} sqrt in norm at", line("norm"), "sqrt(0) is inf")


def block(h, layer):
    """A transformer block with a causal mask of infinities."""
    causal = jnp.tri(len(h), dtype=bool)
    scores = (h @ layer["query"]) @ (h @ layer["key"]).T
    h += jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)) @ h
    h /= jnp.sqrt((h**2).mean(-1, keepdims=True) + layer["epsilon"])  # rms
    hidden = jax.nn.gelu(h @ layer["up"]) * layer["gate"]
    return h + normalise(hidden) @ layer["down"], None


@jax.jit
def transformer(layers, h):
    return (lax.scan(jax.checkpoint(block), h, layers)[0] ** 2).mean()


@pytest.mark.parametrize(
    ("name", "value", "turn", "start", "marker"),
    [("epsilon", -100, 2, FORWARD, "rms"), ("gate", 0, 1, BACKWARD, "norm")],
)
def test_a_nan_planted_in_a_transformer(name, value, turn, start, marker):
    rng = np.random.default_rng(0)
    layers = {x: rng.normal(size=(4, 4, 4)) / 2 for x in ("query", "key", "up", "down")}
    layers |= {"epsilon": np.full(4, 1e-6), "gate": np.ones(4)}
    layers[name][turn] = value
    message = finding(transformer, layers, rng.normal(size=(3, 4)))
    assert_says(message, f"{start} sqrt", line(marker), f"in turn {turn} ")


@pytest.mark.slow
def test_a_mask_is_not_a_fault():
    def attend(h):
        return jax.nn.softmax(h @ h.T + jnp.log(jnp.tri(2))) @ h

    h = jnp.array([[1.0, 2], [0, 1]])
    assert not cr.explain(attend, h).findings
    message = finding(lambda h: jnp.sqrt(attend(h) - 9), h)  # past the mask
    assert_says(message, f"{FORWARD} sqrt", line("past the mask"), "sqrt(-8)")
    assert "infinity" not in message


def test_a_row_that_is_all_masked():
    def attend(scores):
        scores = jnp.where(jnp.array([[True], [False]]), scores, -jnp.inf)  # mask
        return jax.nn.softmax(scores)  # softmax

    assert_says(
        finding(attend, jnp.eye(2)),
        f"{FORWARD} sub in softmax",
        line("softmax"),
        "[1, 0]",
        "whole row is -inf",
        "is a constant",
        line("mask"),
    )


def test_a_nan_that_is_discarded_is_passed_over_though_it_shares_the_array():
    def f(x):
        y = jnp.log(x) + jnp.sqrt(x - 2)
        return jnp.where(x > 0, y, 0)

    message = finding(f, jnp.array([-1.0, 3, -2, 1, 1]))
    assert_says(message, f"{FORWARD} sqrt", "element [3]", "sqrt(-1)")


@pytest.mark.parametrize(
    ("f", "x", "parts"),
    [
        (
            lambda x: jnp.where(x > 0, jnp.sqrt(x), 0),
            [1, -1],
            [f"{BACKWARD} sqrt", "[1]", "cotangent is 0", "with an epsilon"],
        ),
        (
            lambda x: jnp.where(x > 0, x * jnp.log(jnp.array([1.0, -1])), 0),
            [1, -1],
            [f"{FORWARD} log", "value is finite", "the derivative of mul"],
        ),
        (
            lambda x: jnp.exp(x) / jnp.exp(x).sum(),
            [100, 1],
            [f"{FORWARD} div", "div(inf, inf)", "comes from exp", "exp(100)"],
        ),
        (
            lambda x: jnp.sqrt((x * x).sum()),
            [0, 0],
            [f"{BACKWARD} mul", "comes from the derivative of sqrt"],
        ),
        (lambda x: 2 * x, [1, np.nan], ["args[0] holds a NaN from the start", "[1]"]),
        (
            lambda x: x * np.array([np.nan, 1], np.float32),  # data
            [1, 1],
            ["A constant at", line("data"), "holds a NaN", "[0]"],
        ),
        (
            lambda x: jnp.linalg.cholesky(jnp.diag(jnp.sqrt(x)) + 3 * (1 - jnp.eye(2))),
            [25, -1],
            [f"{FORWARD} sqrt"],
        ),
    ],
)
def test_causes(f, x, parts):
    assert_says(finding(f, jnp.array(x, float)), *parts)


def test_what_jax_does_not_differentiate_makes_no_nan():
    def f(x):
        scale = lax.stop_gradient(jnp.sqrt(x)) + jnp.floor(jnp.sqrt(x))
        return x + jax.pure_callback(np.sin, jax.typeof(x), lax.stop_gradient(scale))

    report = cr.explain(f, 0.0)
    assert (report.gradients[0].norm, report.findings, report.notes) == (1, [], ())


def test_the_zero_cotangent_of_a_last_carry_is_followed_as_jax_does():
    def f(x):
        return lax.scan(lambda c, _: (jnp.sqrt(c - 1), c), x, length=2)[1].sum()

    if jnp.isnan(jax.grad(f)(2.0)):
        assert_says(finding(f, 2.0), f"{BACKWARD} sqrt", "in turn 1 ")
    else:
        assert not cr.explain(f, 2.0).findings


@pytest.mark.parametrize(("reverse", "turn"), [(False, 1), (True, 3)])
def test_the_first_turn_to_run_is_named_by_its_index(reverse, turn):
    def f(xs):
        return lax.scan(lambda c, x: (c, jnp.log(x)), 0.0, xs, reverse=reverse)[1]

    assert f"in turn {turn} " in finding(f, jnp.array([1.0, -1, 1, -1, 1]))


def test_each_of_two_nested_loops_has_its_turn():
    xs = jnp.ones((3, 2)).at[2, 1].set(-1)
    message = finding(lambda xs: lax.map(lambda x: lax.map(jnp.log, x), xs), xs)
    assert_says(message, "in turn 1 ", "in turn 2 ")


@pytest.mark.slow
@pytest.mark.parametrize(("bad", "start"), [(-1, FORWARD), (0, BACKWARD)])
def test_a_long_scan(bad, start):
    def step(c, x):
        return jnp.tanh(c) + jnp.sqrt(x * (1 + c**2)), c  # long

    xs = jnp.ones(2000).at[1995].set(bad)
    message = finding(lambda c: lax.scan(step, c, xs)[0], 1.0)
    assert_says(message, start, line("long"), "in turn 1995 ")


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
def test_a_while_loop(batched):
    def f(x, turns):
        def step(state):
            return state[0] + 1, jnp.log(state[1])  # while

        start = (0, lax.stop_gradient(x))
        return x * lax.while_loop(lambda state: state[0] < turns, step, start)[1]

    # The first of the batch stops just before it would make a NaN.
    args = (jnp.array([0.5, 3.0]), jnp.array([1, 5])) if batched else (3.0, 5)
    message = finding(jax.vmap(f) if batched else f, *args)
    assert_says(message, f"{FORWARD} log", line("while"), "turn 3 ", "while loop")


def cancelling_pullback(x, dy):
    return 2 * dy * x**2 / x  # pullback


def with_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (wrapped(x), x), lambda x, d: (cancelling_pullback(x, d),))
    return wrapped


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda dx, _, x: cancelling_pullback(x, dx))
    return wrapped


def with_rrule(function, forward=False):
    wrapped = cr.custom_rule(function, forward=forward)
    wrapped.def_rrule(lambda x: (wrapped(x), lambda dy: cancelling_pullback(x, dy)))
    return wrapped


def square(x):
    return jnp.sqrt(x) ** 4  # body


@pytest.mark.slow
@pytest.mark.parametrize(
    "add_rule",
    [
        with_custom_vjp,
        with_custom_jvp,
        with_rrule,
        functools.partial(with_rrule, forward=True),
    ],
)
def test_a_rule_is_opened_in_both_passes(add_rule):
    ruled = add_rule(square)

    def f(xs):
        return lax.map(lambda x: ruled(x), xs)  # call

    message = finding(f, jnp.array([1.0, -1]))
    assert_says(message, f"{FORWARD} sqrt", line("body"), "turn 1 ")
    message = finding(f, jnp.array([1.0, 0]))
    assert_says(
        message, f"{BACKWARD} square", line("call"), "turn 1 ", line("pullback")
    )


def test_a_hook_that_makes_a_nan():
    def f(x):
        return 0 * cr.hook(
            lambda dx: dx / abs(dx),  # hook
            x,
        )

    assert_says(finding(f, 1.0), BACKWARD, line("hook"), "div(0, 0)")


class Block(linen.Module):
    @linen.compact
    def __call__(self, h, scale):
        mask = linen.make_causal_mask(h[:, 0])
        h += linen.MultiHeadAttention(num_heads=2)(h, mask=mask)
        return linen.LayerNorm(epsilon=0)(scale * h), None  # linen


@pytest.mark.slow
def test_a_scanned_linen_model():
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model = linen.scan(linen.remat(Block), **axes)()
    h, scales = jnp.arange(12.0).reshape(3, 4), jnp.array([1.0, 1, 0])
    variables = model.init(jax.random.key(0), h, scales)
    message = cr.explain(jax.jit(model.apply), variables, h, scales).findings[0].message
    assert_says(
        message, FORWARD, "LayerNorm_0", line("linen"), "inside flax", "turn 2 "
    )
    assert_says(message, "comes from rsqrt", "rsqrt(0)")


@pytest.mark.slow
def test_an_nnx_model_with_state():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(2, 3, rngs=rngs),
        nnx.BatchNorm(3, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )

    @nnx.jit
    def loss(model, x):
        return jnp.log(model(x)).sum()  # nnx

    before = jax.tree.leaves(model)
    message = cr.explain(loss, model, jnp.arange(8.0).reshape(4, 2)).findings[0].message
    assert_says(message, f"{FORWARD} log", line("nnx"))
    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))


@pytest.mark.slow
def test_an_equinox_model_whose_dropout_rate_is_a_python_float():
    model = eqx.nn.MultiheadAttention(2, 4, key=jax.random.key(0))

    @eqx.filter_jit
    def loss(model, h):
        return jax.vmap(normalise)(model(h, h, h)).sum()

    report = cr.explain(loss, model, jnp.zeros((3, 4)))
    assert_says(report.findings[0].message, BACKWARD, line("norm"))
    assert_says(str(report), "held fixed", "args[0].dropout.p")


def test_a_function_that_cannot_be_replayed_says_so():
    def through_a_ref(x):
        ref = jax.new_ref(x)
        ref[...] = jnp.sqrt(ref[...])
        return ref[...]

    for f, reason in [
        (through_a_ref, "Ref"),
        (lambda x: x**0.5 if x < 1 else x, "Python"),
    ]:
        report = str(cr.explain(f, 0.0))
        assert_says(report, "gradient of args[0] holds a NaN or an infinity")
        assert_says(report, "No line is named", reason)
