"""One table of rules under every transform.

Each rule is a fixed multiple of the true derivative, so that a dropped rule shows. The
reference is a stock `custom_jvp` with the same slope.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import chainrax as cr
from chainrax._support.jax_internals import jaxprs


def body(w, x, index):
    return jnp.where(x > 0, jnp.sin(w * x), w * x) * jnp.arange(1.0, 5.0)[index]


def partials(w, x, index):
    slope = jnp.where(x > 0, jnp.cos(w * x), 1.0) * jnp.arange(1.0, 5.0)[index]
    return slope * x, slope * w


def frule_of(f, factor):
    def frule(primals, tangents):
        by_w, by_x = partials(*primals)
        return f(*primals), factor * (by_w * tangents[0] + by_x * tangents[1])

    return frule


def reference(factor):
    f = jax.custom_jvp(body)
    f.defjvp(frule_of(f, factor))
    return f


def build(kind):
    if kind == "scalar_rule":
        return cr.scalar_rule(
            lambda y, *args: (*(3 * p for p in partials(*args)), cr.NoTangent())
        )(body)
    f = cr.custom_rule(body, forward=kind == "derived")

    def rrule(w, x, index):
        positive, cosine = x > 0, jnp.cos(w * x)

        def pullback(dy):
            dz = 3 * dy * jnp.where(positive, cosine, 1.0) * jnp.arange(1.0, 5.0)[index]
            if kind == "thunks":
                return cr.Thunk(lambda: dz * x), cr.Thunk(lambda: dz * w), None
            return dz * x, dz * w, cr.NoTangent()

        # With only an rrule, forward-over-reverse needs the value without the rule.
        return (f.primal if kind in REVERSE_ONLY else f)(w, x, index), pullback

    if kind != "frule":
        f.def_rrule(rrule)
    if kind in ("frule", "both"):
        f.def_frule(frule_of(f, 5 if kind == "both" else 3))
    return f


REVERSE_ONLY = ["rrule", "thunks"]
BOTH_MODES = ["derived", "frule", "both", "scalar_rule"]
W, X = np.float32([0.5, -1.0, 2.0]), np.float32([0.3, -0.7, 1.1])
XS = np.float32(np.arange(12).reshape(4, 3) / 5 - 1)
INDEX = np.int32(2)


def total(f):
    return lambda w, x, index=INDEX: f(w, x, index).sum()


def grad(f):
    return jax.grad(f, argnums=(0, 1))


def scanned(f):
    def loss(w, xs):
        return lax.scan(lambda c, x: (f(c, x, INDEX), None), w, xs)[0].sum()

    return loss


def branched(f):
    return lambda w, x: lax.cond(x[0] > 0, total(f), lambda w, x: w.sum(), w, x)


def mapped(f):
    return lambda w, xs: jax.vmap(f, (None, 0, None))(w, xs, INDEX).sum()


def sharded(f, axis_type=AxisType.Auto):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss(w, xs):
        return lax.psum(f(w, xs[0], INDEX).sum(), "data")

    return loss


def explicit(f):
    with jax.set_mesh(
        mesh := jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    ):
        xs = jax.device_put(XS, NamedSharding(mesh, P("data")))
        return jax.device_get(jax.jit(grad(mapped(f)))(W, xs))


def each_argument_in_turn(f):
    jitted = jax.jit(total(f))
    return [jax.grad(jitted, argnums)(W, X) for argnums in (0, 1, 0, (0, 1), 1)]


def exported(function):
    return jax.export.export(jax.jit(function))(W, X).call(W, X)


def push(function, x=X):
    return lambda w: jax.jvp(
        function, (w, jnp.asarray(x)), (jnp.asarray(X), jnp.ones_like(x))
    )[1]


REVERSE = {
    "grad": lambda f: grad(total(f))(W, X),
    "one argument": lambda f: jax.grad(total(f))(W, X),
    "jit outside": lambda f: jax.jit(grad(total(f)))(W, X, INDEX),
    "jit inside": each_argument_in_turn,
    "vmap outside": lambda f: jax.vmap(grad(total(f)), (None, 0))(W, XS),
    "vmap inside": lambda f: grad(mapped(f))(W, XS),
    "vmap of jit": lambda f: grad(mapped(jax.jit(f)))(W, XS),
    "vmap over the index": lambda f: jax.grad(
        lambda w: jax.vmap(lambda i: f(w, X, i))(jnp.arange(4)).sum()
    )(W),
    "scan": lambda f: grad(scanned(f))(W, XS),
    "vmap of scan": lambda f: jax.vmap(grad(scanned(f)), (0, None))(XS, XS),
    "cond": lambda f: grad(branched(f))(W, X),
    "remat": lambda f: grad(jax.checkpoint(total(f)))(W, X),
    "remat in scan": lambda f: jax.jit(grad(scanned(jax.checkpoint(f))))(W, XS),
    "jacrev": lambda f: jax.jacrev(f, (0, 1))(W, X, INDEX),
    "grad of grad": lambda f: grad(lambda *a: grad(total(f))(*a)[0].sum())(W, X),
    "grad of grad of jit": lambda f: grad(
        lambda *a: grad(jax.jit(total(f)))(*a)[0].sum()
    )(W, X),
    "hessian": lambda f: jax.hessian(total(f), (0, 1))(W, X),
    "shard_map": lambda f: grad(sharded(f))(W, XS),
    "value under shard_map": lambda f: sharded(f)(W, XS),
    "jitted shard_map": lambda f: jax.jit(grad(sharded(f)))(W, XS),
    "explicit mesh": explicit,
    "export": lambda f: exported(grad(total(f))),
}

FORWARD = {
    "jvp": lambda f: push(total(f))(W),
    "jitted jvp": lambda f: jax.jit(push(jax.jit(total(f))))(W),
    "jvp of scan": lambda f: push(scanned(f), XS)(W),
    "jvp of cond": lambda f: push(branched(f))(W),
    "jvp of vmap": lambda f: push(mapped(f), XS)(W),
    "jvp of remat": lambda f: push(jax.checkpoint(total(f)))(W),
    "jvp of shard_map": lambda f: jax.jit(push(sharded(f), XS))(W),
    "jacfwd": lambda f: jax.jacfwd(f, 1)(W, X, INDEX),
    "linearize": lambda f: jax.linearize(total(f), W, X)[1](X, W),
    "jvp of jvp": lambda f: jax.jacfwd(push(total(f)))(W),
    "grad of jvp": lambda f: jax.grad(push(total(f)))(W),
    "export of jvp": lambda f: exported(lambda w, x: push(total(f), x)(w)),
}


@functools.cache
def expected(name, factor):
    return {**REVERSE, **FORWARD}[name](reference(factor))


# An eager shard_map compiles every operation, so it gets one rule for each lowering.
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (name, kind)
        for name in REVERSE
        for kind in REVERSE_ONLY + BOTH_MODES
        if name not in ("shard_map", "value under shard_map")
        or kind in ("thunks", "frule", "both")
    ],
)
def test_reverse_mode_uses_the_rule(name, kind):
    result = REVERSE[name](build(kind))
    chex.assert_trees_all_close(result, expected(name, 3), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", BOTH_MODES)
@pytest.mark.parametrize("name", FORWARD)
def test_forward_mode_uses_the_rule(name, kind):
    result = FORWARD[name](build(kind))
    factor = 5 if kind == "both" else 3
    chex.assert_trees_all_close(result, expected(name, factor), rtol=1e-4, atol=1e-4)


# The search for leaks is slow, so it too gets one rule for each lowering.
@pytest.mark.parametrize("kind", ["thunks", "derived", "both"])
@pytest.mark.parametrize("name", ["grad", "jit inside", "vmap inside", "scan", "remat"])
def test_no_tracer_leaks(name, kind):
    with jax.checking_leaks():
        result = REVERSE[name](build(kind))
    chex.assert_trees_all_close(result, expected(name, 3), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["jit inside", "jitted shard_map", "explicit mesh"])
def test_rules_survive_the_removal_of_jax_s_direct_tracing(name, monkeypatch):
    monkeypatch.setattr(jaxprs, "_trace_directly", None)
    result = REVERSE[name](build("thunks"))
    chex.assert_trees_all_close(result, expected(name, 3), rtol=1e-4, atol=1e-4)


def test_second_order_through_scan_keeps_an_rrule():
    h = cr.custom_rule(lambda x: x)
    h.def_rrule(lambda x: (h(x), lambda dy: 3 * dy))

    def f(x):
        return lax.scan(lambda c, _: (h(c) ** 2, None), x, length=1)[0]

    assert jax.grad(jax.grad(f))(1.0) == 18


def test_shard_map_counts_a_replicated_output_once():
    def primal(w, x):
        return (w * x).sum(), (w**2).sum()

    f = cr.custom_rule(primal)
    f.def_rrule(lambda w, x: (f(w, x), lambda d: (d[0] * x + 2 * d[1] * w, d[0] * w)))

    def loss(g):
        return sharded(lambda w, x, _: sum(g(w, x)))

    chex.assert_trees_all_close(
        grad(loss(f))(W, XS), grad(loss(primal))(W, XS), rtol=1e-5
    )


@pytest.mark.parametrize("forward", [False, True])
def test_the_forward_pass_is_not_run_again(forward):
    f = cr.custom_rule(lambda a, b: jnp.tanh(a @ b), forward=forward)

    @f.def_rrule
    def rrule(a, b):
        y = f(a, b)
        return y, lambda dy: ((dy * (1 - y**2)) @ b.T, a.T @ (dy * (1 - y**2)))

    program = jax.jit(grad(lambda a, b: f(a, b).sum())).lower(XS, XS.T).as_text()
    assert program.count("stablehlo.dot_general") == 3


def test_a_thunk_with_many_residuals_survives_reuse_of_a_jitted_call():
    f = cr.custom_rule(lambda a, b: a * b)

    @f.def_rrule
    def rrule(a, b):
        parts = [a * k for k in range(20)]
        return a * b, lambda d: (
            cr.Thunk(lambda: d * b),
            cr.Thunk(lambda: d * sum(parts)),
        )

    jitted = jax.jit(f)
    assert [jax.grad(jitted, n)(2.0, 3.0) for n in (0, 1, 0)] == [3, 380, 3]


def straight_through(rules):
    """`round`, with the slope 1 in place of 0."""
    f = cr.custom_rule(lambda x: jnp.round(x), forward=rules == "derived")
    if rules != "frule":
        f.def_rrule(lambda x: (f(x), lambda dy: dy))
    if rules in ("frule", "both"):
        f.def_frule(lambda xs, dxs: (f(*xs), dxs[0]))
    return f


def once(step, x):
    return jax.lax.scan(lambda x, _: (step(x), None), x, length=1)[0]


@pytest.mark.parametrize("rules", ["rrule", "derived", "frule", "both"])
@pytest.mark.parametrize(
    "loop",
    [
        once,
        lambda step, x: once(jax.jit(step), x),
        lambda step, x: once(lambda x: once(step, x), x),
        lambda step, x: once(jax.vmap(step), x[None])[0],
        lambda step, x: once(lambda x: jax.lax.cond(x > 0, step, jnp.sin, x), x),
    ],
    ids=["scan", "jit", "nested", "vmap", "cond"],
)
def test_higher_derivatives_through_scan_keep_the_rule(loop, rules):
    f, x = straight_through(rules), jnp.float32(1.3)
    slope = jax.grad(lambda x: loop(lambda x: f(x) ** 3, x))
    outer = jax.grad if rules == "rrule" else jax.jacfwd
    assert jax.jit(lambda x: [jax.grad(slope)(x), outer(jax.grad(slope))(x)])(x) == [
        6,
        6,
    ]


@pytest.mark.parametrize("rules", ["rrule", "derived"])
def test_a_rule_in_a_scan_that_only_the_second_derivative_meets(rules):
    f = straight_through(rules)

    def scanned(x, weights):
        return jax.lax.scan(lambda x, w: (x * f(w), None), x, weights)[0]

    mixed = jax.grad(jax.grad(scanned), 1)(1.0, jnp.array([2.2, 2.9]))
    assert mixed.tolist() == [3, 2]
